//! The library's promises about data, patterns and records.

use std::collections::HashSet;

use bellows_workload::{
    Access, Corruption, Data, Event, Header, Latency, PAGE_BYTES, Page, PageState, Pattern, Place,
    Read, Record, Span, Step, StepKind, Task, Walk,
};

const BLANK: Page = [0; PAGE_BYTES / 8];

fn header(data: Data, page: u64, version: u32) -> Header {
    Header {
        place: Place::Memory,
        seed: 7,
        page,
        version,
        data,
    }
}

fn written(header: Header) -> Page {
    let mut page = BLANK;
    header.write(&mut page);
    page
}

fn bytes(page: &Page) -> Vec<u8> {
    page.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

fn lz4_ratio(data: Data, version: u32) -> f64 {
    let pages = (0..1000).map(|page| bytes(&written(header(data, page * 151, version))));
    let compressed: usize = pages
        .map(|page| lz4_flex::block::compress(&page).len())
        .sum();
    (1000 * PAGE_BYTES) as f64 / compressed as f64
}

#[test]
fn a_flip_of_any_byte_is_found() {
    for data in [Data::Compressible, Data::Random] {
        let header = header(data, 42, 3);
        let good = written(header);
        assert_eq!(header.check(&good), Ok(()));
        for offset in 0..PAGE_BYTES as u64 {
            let mut page = good;
            page[usize::try_from(offset / 8).unwrap()] ^= (1u64 << (offset % 8 * 8)).to_le();
            assert_eq!(header.check(&page), Err(Corruption { page: 42, offset }));
        }
    }
}

#[test]
fn stale_misplaced_and_zeroed_pages_are_found() {
    let expected = header(Data::Compressible, 5, 1);
    assert!(
        expected
            .check(&written(Header {
                version: 0,
                ..expected
            }))
            .is_err()
    );
    assert!(
        expected
            .check(&written(Header {
                page: 6,
                ..expected
            }))
            .is_err()
    );
    assert!(
        expected
            .check(&written(Header {
                seed: 8,
                ..expected
            }))
            .is_err()
    );
    assert!(expected.check(&BLANK).is_err());
}

#[test]
fn data_compresses_as_documented() {
    for (data, version, range) in [
        (Data::Compressible, 0, 3.5..4.0),
        (Data::Random, 0, 0.9..1.0),
        (Data::Mixed, 0, 1.5..1.7),
        (Data::Changing, 0, 3.5..4.0),
        (Data::Changing, 1, 0.9..1.0),
    ] {
        let ratio = lz4_ratio(data, version);
        println!("{data}, version {version}: {ratio:.2}x");
        assert!(range.contains(&ratio), "{data}, version {version}: {ratio}");
    }
}

#[test]
fn pages_name_themselves_and_differ_beyond_their_headers() {
    let mut bodies = HashSet::new();
    for page in 0..1000 {
        let header = header(Data::Compressible, page, 2);
        let bytes = bytes(&written(header));
        assert_eq!(Header::parse(&bytes), Some(header));
        assert!(bodies.insert(bytes[Header::BYTES..].to_vec()));
    }
    assert_eq!(Header::parse(&[0; PAGE_BYTES]), None);
    assert_eq!(Header::parse(b"BELLOWS1"), None);
}

/// How often one pass that always writes has written each of 1000 pages.
fn writes_in_a_pass(access: Access, hot_pages: usize) -> Vec<u32> {
    let mut pages = vec![BLANK; 1000];
    let mut states = vec![PageState::new(Data::Changing); 1000];
    let mut rest = Span::new(7, &mut pages, &mut states);
    (0..1000).for_each(|index| rest.fill(index));
    let hot = rest.take_front(hot_pages);
    let pattern = Pattern {
        access,
        hot_pages,
        outside: 10,
        write_percent: 100,
        read: Read::Page,
        timed: false,
    };
    let mut walk = Walk::new(pattern, 1, hot, rest);
    (0..walk.accesses_per_pass()).for_each(|_| walk.access().unwrap());
    pages
        .iter()
        .map(|page| Header::parse(&bytes(page)).unwrap().version)
        .collect()
}

#[test]
fn patterns_visit_the_pages_they_should() {
    assert_eq!(writes_in_a_pass(Access::Sequential, 0), [1; 1000]);

    let uniform = writes_in_a_pass(Access::Uniform, 0);
    assert!((450..550).contains(&uniform[..500].iter().sum::<u32>()));

    let skewed = writes_in_a_pass(Access::Skewed, 50);
    assert_eq!(skewed[..50].iter().sum::<u32>(), 900);
    assert_eq!(skewed[50..].iter().sum::<u32>(), 100);

    let scan = writes_in_a_pass(Access::Scan, 50);
    assert_eq!(scan[..50], [0; 50]);
    assert_eq!(scan[50..], [1; 950]);
}

#[test]
fn records_survive_a_noisy_console_or_are_dropped() {
    let corrupt = Event::Corrupt(Corruption {
        page: 9,
        offset: 17,
    });
    for event in [
        Event::Progress,
        Event::Waiting,
        Event::Done,
        Event::Intact,
        corrupt,
    ] {
        let record = Record {
            event,
            step: StepKind::VerifyFile,
            index: 2,
            held_bytes: 4096,
            guest_used_bytes: 8192,
            processed_bytes: 12288,
            elapsed_ms: 1500,
        };
        let line = record.to_string();
        assert_eq!(
            Record::parse(&format!("[ 1.0] noise {line}\r\n")),
            Some(record)
        );
        for cut in 0..line.len() {
            let parsed = Record::parse(&format!("{}[ 2.0] noise\r\n", &line[..cut]));
            assert!(parsed.is_none_or(|parsed| parsed == record), "cut at {cut}");
        }
    }
}

#[test]
fn bad_steps_name_their_fault() {
    for (word, message) in [
        ("fil", r#"unknown step "fil""#),
        ("fill", r#"missing key "size""#),
        ("fill:size=600", r#"bad value in "size=600""#),
        ("fill:size=1K", r#"bad value in "size=1K""#),
        (
            "fill:size=99999999999999G",
            r#"bad value in "size=99999999999999G""#,
        ),
        ("fill:size=4K,size=8K", r#"unexpected "size=8K""#),
        ("run:writes=101", r#"bad value in "writes=101""#),
        ("run:passes=1,seconds=1", r#"unexpected "passes=1""#),
        ("run:access=skewed", r#"missing key "hot""#),
    ] {
        assert_eq!(Step::parse(word).unwrap_err().to_string(), message);
    }
}

/// Runs one pass of a step over a single page.
fn visit(step: &str, page: &mut Page, state: &mut PageState) -> Result<(), Corruption> {
    let span = Span::new(7, std::slice::from_mut(page), std::slice::from_mut(state));
    Task::divide(Step::parse(step).unwrap(), 0, span, 1).try_for_each(|mut task| task.visit(0))
}

#[test]
fn one_word_tells_a_stale_or_zeroed_page_from_the_right_one() {
    for loaded in [false, true] {
        let (mut page, mut state) = ([BLANK], [PageState::new(Data::Compressible)]);
        let mut span = Span::new(7, &mut page, &mut state);
        span.fill(0);
        if loaded {
            span.load(0, &written(header(Data::Random, 9, 0)));
        }
        let ([mut page], [mut state]) = (page, state);
        let stale = page;
        visit("run:writes=100", &mut page, &mut state).unwrap();
        visit("run:read=word", &mut page, &mut state).unwrap();
        for mut wrong in [stale, BLANK] {
            assert!(visit("run:read=word", &mut wrong, &mut state).is_err());
        }
    }
}

#[test]
fn any_flipped_bit_in_a_loaded_page_is_found() {
    let (mut pages, mut states) = ([BLANK], [PageState::new(Data::Random)]);
    Span::new(7, &mut pages, &mut states).load(0, &BLANK);
    visit("verify", &mut pages[0], &mut states[0]).unwrap();
    for bit in 0..PAGE_BYTES * 8 {
        let mut page = BLANK;
        page[bit / 64] ^= 1 << (bit % 64);
        assert!(
            visit("verify", &mut page, &mut states[0]).is_err(),
            "bit {bit}"
        );
    }
}

#[test]
fn a_latency_line_reads_back_and_is_no_record() {
    let latency = Latency {
        index: 2,
        accesses: 1000,
        deciles_ns: [1, 2, 3, 4, 90, 6, 7, 8, 9],
        p99_ns: 40_000,
    };
    let line = format!("{latency}\r");
    assert_eq!(
        (Latency::parse(&line), Record::parse(&line)),
        (Some(latency), None)
    );
}
