//! Foresees, from a libvirt domain's XML, what wrapping its QEMU would change or refuse.

mod devices;
mod element;
mod memory;

use std::ffi::OsString;

use anyhow::{Result, anyhow, ensure};
use roxmltree::{Document, Error, ParsingOptions};

use self::element::{Element, QEMU_NAMESPACE};
use crate::findings::{Findings, PINNED};
use crate::qemu::line::{self, additions::ADDED_MONITOR};

/// A libvirt domain.
pub struct Domain<'a> {
    document: Document<'a>,
    breaks: Vec<usize>,
}

impl<'a> Domain<'a> {
    /// Fails if the text is no domain.
    pub fn parse(text: &'a str) -> Result<Self> {
        let options = ParsingOptions {
            allow_dtd: true,
            ..ParsingOptions::default()
        };
        let document =
            Document::parse_with_options(text, options).map_err(|error| match &error {
                Error::UnknownNamespace(prefix, _) if prefix == "qemu" => {
                    anyhow!("{error}; add xmlns:qemu='{QEMU_NAMESPACE}' to <domain>")
                }
                _ => anyhow!("it is not XML: {error}"),
            })?;
        let breaks = text.match_indices('\n').map(|(at, _)| at).collect();
        let domain = Self { document, breaks };
        let root = domain.root();
        ensure!(root.name() == "domain", "it has {root}, and not <domain>");
        Ok(domain)
    }

    fn root(&self) -> Element<'_> {
        Element {
            node: self.document.root_element(),
            breaks: &self.breaks,
        }
    }

    /// The path of its emulator, if it names one.
    pub fn emulator(&self) -> Option<String> {
        self.root().first("devices/emulator").map(Element::text)
    }

    /// The names and values that it puts in its emulator's environment.
    pub fn variables(&self) -> Vec<(&str, &str)> {
        let all = self.root().all("qemu:commandline/qemu:env").into_iter();
        all.map(|it| (it.get("name"), it.get("value"))).collect()
    }

    /// Says how to give it a variable that it lacks.
    pub fn how_to_set(&self, name: &str, value: &str) -> String {
        let (root, variable) = (
            self.root(),
            format!("<qemu:env name='{name}' value='{value}'/>"),
        );
        let list = format!("<qemu:commandline>{variable}</qemu:commandline>");
        match root.node.lookup_prefix(QEMU_NAMESPACE) {
            _ if root.first("qemu:commandline").is_some() => {
                format!("add {variable} to <qemu:commandline>")
            }
            Some("qemu") => format!("add {list} to <domain>"),
            _ => format!("give <domain> xmlns:qemu='{QEMU_NAMESPACE}', and add {list} to it"),
        }
    }

    /// Adds to `findings`, and returns the size of all the memory that Bellows would page.
    pub fn review(&self, agent: bool, findings: &mut Findings) -> u64 {
        let domain = self.root();
        if !["kvm", "qemu"].contains(&domain.get("type")) {
            findings.refuse(domain, "is not run by QEMU", "set type='kvm'");
        }
        if let Some(os) = domain.first("os/type")
            && !["", "x86_64", "i686"].contains(&os.get("arch"))
        {
            findings.refuse(os, "is not an x86 guest", "run it without Bellows");
        }
        if let Some(security) = domain.first("launchSecurity") {
            let fix = "run a confidential guest without Bellows";
            findings.refuse(security, PINNED, fix);
        }
        let backed_bytes = memory::review(domain, findings);
        devices::review(domain, agent, findings);
        findings.change(ADDED_MONITOR);
        let arguments = domain.all("qemu:commandline/qemu:arg").into_iter();
        let arguments: Vec<OsString> = arguments.map(|it| it.get("value").into()).collect();
        backed_bytes.saturating_add(line::review_extras(&arguments, findings))
    }
}

#[cfg(test)]
mod tests;
