//! An element of a domain's XML.

use std::fmt;

use roxmltree::Node;

use crate::findings::Findings;

/// Of the elements that pass things straight to QEMU.
pub const QEMU_NAMESPACE: &str = "http://libvirt.org/schemas/domain/qemu/1.0";

#[derive(Clone, Copy)]
pub struct Element<'a> {
    pub node: Node<'a, 'a>,
    /// The offset of each line break in the document.
    pub breaks: &'a [usize],
}

impl<'a> Element<'a> {
    pub fn name(self) -> &'a str {
        self.node.tag_name().name()
    }

    pub fn children(self) -> impl Iterator<Item = Self> {
        let nodes = self.node.children().filter(Node::is_element);
        nodes.map(move |node| Self { node, ..self })
    }

    /// The elements at a path below this one, such as `cpu/numa/cell` or `qemu:commandline`.
    pub fn all(self, path: &str) -> Vec<Self> {
        path.split('/').fold(vec![self], |parents, step| {
            let wanted = match step.strip_prefix("qemu:") {
                Some(name) => (Some(QEMU_NAMESPACE), name),
                None => (None, step),
            };
            let children = parents.into_iter().flat_map(Self::children);
            (children.filter(|it| (it.node.tag_name().namespace(), it.name()) == wanted)).collect()
        })
    }

    pub fn first(self, path: &str) -> Option<Self> {
        self.all(path).first().copied()
    }

    /// An attribute, or nothing.
    pub fn get(self, attribute: &str) -> &'a str {
        self.node.attribute(attribute).unwrap_or_default()
    }

    /// An attribute of the first element at `path`, or nothing.
    pub fn get_at(self, path: &str, attribute: &str) -> &'a str {
        self.first(path).map_or("", |it| it.get(attribute))
    }

    pub fn text(self) -> String {
        let parts = self.node.children().filter(Node::is_text);
        let text: String = parts.filter_map(|part| part.text()).collect();
        text.trim().to_owned()
    }

    /// `number` of this element's `unit`, in bytes. One that cannot be read is refused.
    pub fn bytes(self, number: &str, findings: &mut Findings) -> Option<u64> {
        let unit = self.get("unit");
        let bytes = (number.trim().parse::<u64>().ok())
            .and_then(|number| number.checked_mul(unit_bytes(unit)?));
        if bytes.is_none() {
            let why = format!("has the size {number:?}, which libvirt cannot read in that unit");
            findings.refuse(self, why, "write a whole number of KiB, MiB or GiB");
        }
        bytes
    }
}

/// `MB` is decimal, and `M` and `MiB` are binary. The default is KiB.
fn unit_bytes(unit: &str) -> Option<u64> {
    let unit = unit.to_ascii_lowercase();
    let (base, prefix): (u64, _) = match unit.as_bytes() {
        [] => return Some(1024),
        b"b" | b"byte" | b"bytes" => return Some(1),
        [prefix] | [prefix, b'i', b'b'] => (1024, prefix),
        [prefix, b'b'] => (1000, prefix),
        _ => return None,
    };
    let (power, _) = (1..).zip(b"kmgtpe").find(|(_, known)| *known == prefix)?;
    Some(base.pow(power))
}

impl fmt::Display for Element<'_> {
    /// Its start tag, and where that is.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "<{}", self.name())?;
        for attribute in self.node.attributes() {
            write!(out, " {}='{}'", attribute.name(), attribute.value())?;
        }
        let start = self.node.range().start;
        let line = 1 + self.breaks.partition_point(|&at| at < start);
        write!(out, "> on line {line}")
    }
}
