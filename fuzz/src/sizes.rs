//! Sizes, on the command line and in JSON.

use bellows_api::Size;

pub fn run(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let parsed = text.parse::<Size>().ok();
    assert_eq!(serde_json::from_value(text.as_ref().into()).ok(), parsed);
    if let Some(Size(bytes)) = parsed {
        let unit = text.trim_start_matches(|c: char| !c.is_ascii_alphabetic());
        let number: f64 = text[..text.len() - unit.len()].trim().parse().unwrap();
        let power = "BKMGT".find(&unit[..1].to_uppercase()).unwrap();
        let expected = number * (1_u64 << (10 * power)) as f64;
        assert!((bytes as f64 - expected).abs() <= 1.0 + expected * 1e-12);
    }
    for size in parsed.into_iter().chain(serde_json::from_slice(input)) {
        // What is printed has one decimal, which may round past the largest size.
        let Ok(Size(again)) = size.to_string().parse() else {
            assert!(size.0 > u64::MAX - (1 << 40));
            continue;
        };
        assert!(again.abs_diff(size.0) <= size.0 / 19);
    }
}
