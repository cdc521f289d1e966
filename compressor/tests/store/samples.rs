//! Seeded pages, for the tests and the benchmarks. The format fixture depends on their bytes.

use bellows_compressor::{PAGE_SIZE, Page};

/// A well-mixed function of `seed` and `index`.
pub fn random(seed: u64, index: u64) -> u64 {
    (0..3).fold(seed.rotate_left(32) ^ index ^ 0x5bd1_e995, |x, _| {
        (x ^ (x >> 29))
            .wrapping_mul(0xbf58_476d_1ce4_e5b9)
            .rotate_left(23)
    })
}

/// `len` random bytes and then zeros, which compress to a little more than `len`.
pub fn noise(seed: u64, len: usize) -> Page {
    let mut page = [0; PAGE_SIZE];
    for (index, bytes) in (0..).zip(page[..len].chunks_mut(8)) {
        bytes.copy_from_slice(&random(seed, index).to_le_bytes()[..bytes.len()]);
    }
    page
}

/// Rows of text with random fields, which exercise matching and entropy coding.
pub fn records(seed: u64) -> Page {
    let rows = (0..).flat_map(|row| {
        let value = random(seed, row);
        let state = ["open", "paid", "shipped", "returned"][(value >> 60) as usize % 4];
        let (id, total) = (value % 10_000_000, (value >> 32) % 1000);
        format!("{{\"customer\":{id},\"state\":\"{state}\",\"total\":{total}}}\n").into_bytes()
    });
    let mut page = [0; PAGE_SIZE];
    page.iter_mut()
        .zip(rows)
        .for_each(|(byte, text)| *byte = text);
    page
}

/// `pattern`, repeated.
pub fn filled(pattern: u32) -> Page {
    std::array::from_fn(|index| pattern.to_le_bytes()[index % 4])
}
