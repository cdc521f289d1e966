//! Sizes, as QEMU reads them.

const UNITS: &str = "BKMGTPE";

/// A number of bytes in decimal or hexadecimal, with at most one letter for its unit. A decimal one
/// that has a unit may have a fraction.
pub fn bytes(text: &str) -> Option<u64> {
    let text = text.trim_start();
    let text = text.strip_prefix('+').unwrap_or(text);
    let (radix, text) = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => (16, digits),
        None => (10, text),
    };
    let end = text.find(|c: char| !c.is_digit(radix) && c != '.');
    let (number, unit) = text.split_at(end.unwrap_or(text.len()));
    let power = match unit.len() {
        0 | 1 => UNITS.find(&unit.to_ascii_uppercase())?,
        _ => return None,
    };
    let unit = 1_u64 << (10 * power);
    let Some((whole, _)) = number.split_once('.') else {
        return u64::from_str_radix(number, radix).ok()?.checked_mul(unit);
    };
    if radix == 16 || number == "." {
        return None;
    }
    let fraction: f64 = format!("0{}", &number[whole.len()..]).parse().ok()?;
    if unit == 1 && fraction > 0.0 {
        return None;
    }
    let whole: u64 = format!("0{whole}").parse().ok()?;
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "it is between 0 and the unit"
    )]
    let part = (fraction * unit as f64).round() as u64;
    whole.checked_mul(unit)?.checked_add(part)
}

/// The size of `-m`, which is in MiB if it ends in a digit.
pub fn of_memory(text: &str) -> Option<u64> {
    match text.ends_with(|c: char| c.is_ascii_digit()) {
        true => bytes(&format!("{text}M")),
        false => bytes(text),
    }
}
