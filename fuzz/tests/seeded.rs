//! Each target on seeded bytes and on its dictionary's words, so that the targets stay in order.

use bellows_fuzz::TARGETS;

#[test]
fn no_target_finds_a_fault() {
    let words: Vec<_> = include_str!("../words.dict")
        .lines()
        .map(|line| line.trim_matches('"'))
        .collect();
    for (name, run) in TARGETS {
        let mut rng = fastrand::Rng::with_seed(1);
        for case in 0..300 {
            let input: Vec<u8> = if case % 2 == 0 {
                (0..rng.usize(..200)).map(|_| rng.u8(..)).collect()
            } else {
                let chosen = (0..rng.usize(..5)).map(|_| words[rng.usize(..words.len())]);
                chosen.flat_map(str::bytes).collect()
            };
            let outcome = std::panic::catch_unwind(|| run(&input));
            assert!(outcome.is_ok(), "{name} failed on {input:?}");
        }
    }
}
