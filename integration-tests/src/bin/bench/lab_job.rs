//! Has this program do a part of a benchmark in a lab, and brings the result back.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use bellows_integration_tests::Lab;
use serde::Serialize;
use serde::de::DeserializeOwned;

const JOB_VARIABLE: &str = "BELLOWS_BENCH_JOB";
const RESULT: &str = "bench: result ";

/// Runs `benchmark` in the lab, where it must [`serve`] the job.
pub fn run<R: DeserializeOwned>(
    lab: Lab,
    benchmark: &str,
    job: &impl Serialize,
    timeout: Duration,
) -> Result<R> {
    let job = serde_json::to_string(job)?.replace('\'', r"'\''");
    let seconds = timeout.as_secs();
    let command =
        format!("BELLOWS_TEST_TIMEOUT={seconds} {JOB_VARIABLE}='{job}' bench {benchmark}");
    let (mut result, mut said) = (None, String::new());
    let lab = lab.program("bench", std::env::current_exe()?);
    lab.run(&command, timeout, |line| match line.strip_prefix(RESULT) {
        Some(json) => result = Some(serde_json::from_str(json)),
        None => said += &format!("\n{line}"),
    })?;
    Ok(result.with_context(|| format!("the lab gave no result:{said}"))??)
}

/// Does the job that this lab was started for.
pub fn serve<J: DeserializeOwned, R: Serialize>(work: impl FnOnce(J) -> Result<R>) -> Result<()> {
    let job = serde_json::from_str(&std::env::var(JOB_VARIABLE).context(JOB_VARIABLE)?)?;
    println!("{RESULT}{}", serde_json::to_string(&work(job)?)?);
    Ok(())
}

/// Each job's result, in order. A lab has one CPU, so one runs on each core.
pub fn on_each_core<J: Sync, R: Send>(jobs: &[J], work: impl Fn(&J) -> R + Sync) -> Vec<R> {
    let queue = Mutex::new(jobs.iter().enumerate());
    let next = || queue.lock().expect("taking a job does not panic").next();
    let worker = || -> Vec<_> {
        let done = std::iter::from_fn(next).map(|(index, job)| (index, work(job)));
        done.collect()
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let mut results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(worker)).collect();
        let results = threads
            .into_iter()
            .map(|it| it.join().expect("a job does not panic"));
        results.flatten().collect()
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
