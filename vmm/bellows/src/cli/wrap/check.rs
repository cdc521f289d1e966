//! `bellows wrap --check`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bellows_api::{MIB, Size};
use bellows_drivers::{Domain, Findings, Line};
use bellows_pager::minimum_dram;
use bellows_runtime::{Wording, purchase};

use super::settings::{DRAM_VARIABLE, EMULATOR_NAME, Settings};
use crate::cli::output::{self, printable};

/// The most that `virsh define` reads.
const MAX_DOMAIN_BYTES: u64 = 10 * MIB;
/// What the emulator runs, unless it is told otherwise.
const DEFAULT_QEMU: &str = "qemu-system-x86_64";

pub(super) fn line(line: &Line, settings: &Settings) -> Result<()> {
    if line.is_probe() {
        return output::write(b"ok: this starts no guest, so it runs unchanged\n");
    }
    let (plan, findings) = line.review(settings.agent);
    conclude(findings, &[], plan.backed_bytes, settings)
}

/// `dram` is what to try if the domain does not say.
pub(super) fn domain(path: &Path, dram: Option<Size>) -> Result<()> {
    let failure = || match path == Path::new("-") {
        true => "cannot read a domain from standard input".to_owned(),
        false => format!("cannot read the domain {path:?}"),
    };
    let text = read(path).with_context(failure)?;
    let domain = Domain::parse(&text).with_context(failure)?;
    let mut findings = Findings::default();
    let mut settings = Settings::of_variables(&domain.variables(), &mut findings)?;
    let backed_bytes = domain.review(settings.agent, &mut findings);

    let mut edits = Vec::new();
    let emulator = domain.emulator().unwrap_or_default();
    let program = Path::new(&emulator).file_name();
    if program != Some(EMULATOR_NAME.as_ref()) {
        let path = std::env::current_exe()?.with_file_name(EMULATOR_NAME);
        edits.push(format!("set <emulator> in <devices> to {}", path.display()));
        if program.is_some_and(|program| program != DEFAULT_QEMU) {
            findings.note(format_args!(
                "{EMULATOR_NAME} runs the {DEFAULT_QEMU} on libvirt's PATH, and not {emulator}"
            ));
        }
    }
    if !(domain.variables().iter()).any(|(name, _)| *name == DRAM_VARIABLE) {
        settings.dram = dram;
        let mib = dram.map_or(backed_bytes, |dram| dram.0).div_ceil(MIB);
        edits.push(domain.how_to_set(DRAM_VARIABLE, &format!("{mib}M")));
    }
    conclude(findings, &edits, backed_bytes, &settings)
}

fn read(path: &Path) -> Result<String> {
    let input: Box<dyn Read> = match path == Path::new("-") {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(path)?),
    };
    let mut bytes = Vec::new();
    let length = input.take(MAX_DOMAIN_BYTES + 1).read_to_end(&mut bytes)?;
    let limit = Size(MAX_DOMAIN_BYTES);
    ensure!(length as u64 <= limit.0, "it is longer than {limit}");
    ensure!(
        !bytes.contains(&0),
        "it is not plain text; save it as UTF-8"
    );
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Checks the purchase, prints everything, and fails if anything is refused.
fn conclude(
    mut findings: Findings,
    edits: &[String],
    backed_bytes: u64,
    settings: &Settings,
) -> Result<()> {
    let least = Size(minimum_dram(backed_bytes));
    if let Some(dram) = settings.dram
        && let Err(refusal) = purchase(
            backed_bytes,
            dram,
            settings.min_uncompressed,
            Wording::Flags,
        )
    {
        let fix = match dram.0 < least.0 {
            true => format!("set --dram or {DRAM_VARIABLE} to at least {least}"),
            false => "change that size".into(),
        };
        findings.refuse("the purchase:", refusal, fix);
    }
    if let Err(error) = settings.labels() {
        findings.refuse("the labels:", error, "remove some");
    }

    let kinds = [
        ("change", &findings.changes[..]),
        ("note", &findings.notes),
        ("edit", edits),
    ];
    let mut lines = Vec::new();
    for (kind, texts) in kinds {
        lines.extend(texts.iter().map(|text| format!("{kind}: {text}")));
    }
    for objection in &findings.objections {
        lines.push(format!("refused: {} {}", objection.subject, objection.why));
        lines.push(format!("  fix: {}", objection.fix));
    }
    let refusals = findings.objections.len();
    if refusals == 0 {
        let when = if edits.is_empty() {
            ""
        } else {
            "once it is edited, "
        };
        lines.push(format!(
            "ok: {when}this VM can be wrapped in {least} of DRAM or more"
        ));
    }
    let text: String = lines.iter().map(|line| printable(line) + "\n").collect();
    // The verdict stands even if nobody reads the list.
    let written = output::write(text.as_bytes());
    match refusals {
        0 => written,
        1 => bail!("cannot wrap this VM, for 1 reason"),
        _ => bail!("cannot wrap this VM, for {refusals} reasons"),
    }
}
