//! Direct reads and writes of disks, each read checked against the last write.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::thread;
use std::time::{Duration, Instant};

use bellows_workload::{Data, Header, PAGE_BYTES, PREFIX, Page, Place};

use crate::file::bytes;
use crate::meter::Failure;

const O_DIRECT: i32 = 0o40000;
/// Requests in flight on each disk. Each thread has an extent of its own.
const THREADS: usize = 4;
const EXTENT_PAGES: usize = 32;

#[repr(align(4096))]
struct Extent([Page; EXTENT_PAGES]);

/// `args` are the seconds to go on for, and the disks.
pub fn run(args: &[String]) -> Result<(), Failure> {
    let seconds = args.first().and_then(|text| text.parse::<u32>().ok());
    let (Some(seconds), Some(paths @ [_, ..])) = (seconds, args.get(1..)) else {
        return Err("direct takes seconds and paths; see --help"
            .to_owned()
            .into());
    };
    let end = Instant::now() + Duration::from_secs(seconds.into());
    thread::scope(|scope| {
        let start = |path| (0..THREADS).map(move |at| scope.spawn(move || exercise(path, at, end)));
        let disks: Vec<Vec<_>> = (paths.iter()).map(|path| start(path).collect()).collect();
        for (path, threads) in paths.iter().zip(disks) {
            let reads = threads
                .into_iter()
                .map(|it| it.join().expect("it does not panic"));
            let reads: u32 = reads.sum::<Result<_, _>>()?;
            println!("{PREFIX}direct path={path} reads={reads}");
        }
        Ok(())
    })
}

/// Writes an extent anew and reads it back until `end`, and says how often.
fn exercise(path: &str, extent: usize, end: Instant) -> Result<u32, Failure> {
    let failed = |error| Failure::Error(format!("cannot use {path}: {error}"));
    let mut options = File::options();
    let file = options
        .read(true)
        .write(true)
        .custom_flags(O_DIRECT)
        .open(path)
        .map_err(failed)?;
    let [mut sent, mut received] =
        [(); 2].map(|()| Box::new(Extent([[0; PAGE_BYTES / 8]; EXTENT_PAGES])));
    let first = (extent * EXTENT_PAGES) as u64;
    let (offset, mut version) = (first * PAGE_BYTES as u64, 0);
    while version == 0 || Instant::now() < end {
        version += 1;
        let headers = (first..).map(|page| Header {
            place: Place::File,
            seed: 1,
            page,
            version,
            data: Data::Mixed,
        });
        (headers.clone().zip(&mut sent.0)).for_each(|(header, page)| header.write(page));
        file.write_all_at(bytes(&mut sent.0), offset)
            .map_err(failed)?;
        file.read_exact_at(bytes(&mut received.0), offset)
            .map_err(failed)?;
        for (header, page) in headers.zip(&received.0) {
            header.check(page).inspect_err(|at| {
                println!(
                    "{PREFIX}direct path={path} wrong page={} offset={}",
                    at.page, at.offset
                );
            })?;
        }
    }
    Ok(version)
}
