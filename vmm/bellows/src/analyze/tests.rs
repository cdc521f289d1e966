use bellows_api::MIB;

use super::*;

fn analyze_bytes(bytes: &[u8], raw: bool, sample_bytes: u64) -> Result<Analysis> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, bytes)?;
    analyze(&Source::file(file.path(), raw)?, sample_bytes, |_| {})
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// A 64-bit ELF file of type `kind` whose segments, given by offset and size, lie in `memory`.
fn elf(kind: u16, segments: &[(u64, u64)], memory: &[u8]) -> Vec<u8> {
    let mut file = b"\x7fELF\x02\x01\x01".to_vec();
    file.resize(16, 0);
    file.extend([kind, 62, 1, 0].map(u16::to_le_bytes).concat());
    file.extend([0, 64, 0].map(u64::to_le_bytes).concat());
    let count = u16::try_from(segments.len()).unwrap();
    file.extend(
        [0, 0, 64, 56, count, 0, 0, 0]
            .map(u16::to_le_bytes)
            .concat(),
    );
    let start = 64 + 56 * u64::from(count);
    for &(offset, size) in segments {
        let header = [1, start + offset, 0, 0, size, size, 0];
        file.extend(header.map(u64::to_le_bytes).concat());
    }
    [&file, memory].concat()
}

#[test]
fn zeros_cost_their_metadata_and_noise_its_size() {
    let image = [vec![0; 100 * PAGE_SIZE], noise(10 * PAGE_SIZE)].concat();
    let analysis = analyze_bytes(&image, false, MIB).unwrap();
    assert_eq!(analysis.nonzero_bytes, 10 * PAGE_BYTES);
    assert_eq!(analysis.histogram[7].pages, 10);
    assert_eq!(analysis.formats.len() + analysis.references.len(), PASSES);
    for (name, cost) in analysis.formats.iter().chain(&analysis.references) {
        let metadata = match STORED.iter().any(|(stored, _)| stored == name) {
            true => bellows_pager::metadata_bytes(110),
            false => 110 * 64,
        };
        let expected = (10 * PAGE_BYTES + metadata, 0);
        assert_eq!((cost.dram_bytes, cost.error_bytes), expected, "{name}");
    }
}

#[test]
fn auto_finds_what_pages_have_in_common() {
    let page = [noise(2048), vec![0; 2048]].concat();
    let image = [page.repeat(1000), vec![7; 5]].concat();
    let formats = analyze_bytes(&image, true, 8 * MIB).unwrap().formats;
    assert!(
        formats["zstd"].dram_bytes > 2_048_000 && formats["auto"].dram_bytes < 100_000,
        "{formats:?}"
    );
}

#[test]
fn a_sample_is_within_its_stated_error() {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut image = noise(32 << 20);
    for run in image.chunks_mut(64 * PAGE_SIZE) {
        run[rng.usize(..64) * PAGE_SIZE..].fill(0);
    }
    let [whole, part] = [32, 8].map(|mib| analyze_bytes(&image, false, mib * MIB).unwrap());
    assert_eq!((part.image_bytes, part.sampled_bytes), (32 * MIB, 8 * MIB));
    for (name, cost) in &part.formats {
        let truth = whole.formats[name].dram_bytes;
        let bounds = cost.dram_bytes.abs_diff(truth)..truth / 4;
        assert!(bounds.contains(&cost.error_bytes), "{cost:?}, {truth}");
    }
}

#[test]
fn a_core_counts_each_byte_of_its_segments_once() {
    let segments = [(0, 8192), (4096, 8192), (16384, 4096), (0, 0)];
    let analysis = analyze_bytes(&elf(4, &segments, &noise(20480)), false, MIB).unwrap();
    assert_eq!(analysis.source, "core");
    assert_eq!(analysis.formats["mxt"].dram_bytes, 4 * (4096 + 64));
}

#[test]
fn a_file_that_is_not_whole_memory_is_refused() {
    let core = elf(4, &[(0, 8192)], &noise(8192));
    for (bytes, cause) in [
        (&[][..], "it is empty"),
        (&[1, 2], "it has 2 bytes"),
        (&noise(5000), "truncated or not a memory image"),
        (&core[..5000], "truncated core"),
        (&core[..70], "headers are truncated"),
        (&elf(4, &[(u64::MAX / 2, u64::MAX)], &[]), "truncated core"),
        (&elf(4, &[], &[]), "no memory"),
        (&elf(2, &[(0, 8192)], &noise(8192)), "not a core"),
        (&[b"QFI\xfb", &[0; 4092][..]].concat(), "qcow2"),
    ] {
        let error = format!("{:#}", analyze_bytes(bytes, false, MIB).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}
