//! The command line, checked as a whole before anything runs.

use core::fmt;

use crate::{Step, StepError, to_usize};

const MAX_THREADS: u64 = 1024;

/// A checked command line. It keeps the words, since there is nowhere to keep a list of steps.
pub struct Plan<Words> {
    /// What the contents of pages and the order of accesses follow from.
    pub seed: u64,
    /// How many threads share each step.
    pub threads: usize,
    /// The most pages held at any time.
    pub peak_pages: usize,
    words: Words,
}

/// Why a command line is not a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlanError<'a>(Problem<'a>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Problem<'a> {
    NoNumber(&'a str),
    BadNumber(&'a str, &'a str),
    Threads(u64),
    Spelling(&'a str, StepError<'a>),
    Impossible(&'a str, &'static str),
    Empty,
}

impl fmt::Display for PlanError<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Problem::NoNumber(option) => write!(f, "{option} needs a number"),
            Problem::BadNumber(option, value) => {
                write!(f, "{option} needs a number, not {value:?}")
            }
            Problem::Threads(count) => write!(f, "--threads takes 1 to {MAX_THREADS}, not {count}"),
            Problem::Spelling(word, error) => write!(f, "{word}: {error}"),
            Problem::Impossible(word, why) => write!(f, "{word}: {why}"),
            Problem::Empty => f.write_str("no steps given"),
        }
    }
}

impl core::error::Error for PlanError<'_> {}

impl<'a, Words: Iterator<Item = &'a str> + Clone> Plan<Words> {
    /// Reads `[--seed N] [--threads N] STEP...`. `refusal` says why this guest cannot run a step.
    pub fn parse(
        words: Words,
        refusal: fn(Step<'_>) -> Option<&'static str>,
    ) -> Result<Self, PlanError<'a>> {
        let mut plan = Self {
            seed: 1,
            threads: 1,
            peak_pages: 0,
            words,
        };
        plan.read(refusal).map_err(PlanError)?;
        Ok(plan)
    }

    /// The steps, in order.
    pub fn steps(&self) -> impl Iterator<Item = Step<'a>> {
        // The only other words in a checked plan are options and their numbers.
        self.words.clone().filter_map(|word| Step::parse(word).ok())
    }

    fn read(&mut self, refusal: fn(Step<'_>) -> Option<&'static str>) -> Result<(), Problem<'a>> {
        let mut held = 0;
        let mut words = self.words.clone();
        while let Some(word) = words.next() {
            match word {
                "--seed" => self.seed = number(word, words.next())?,
                "--threads" => match number(word, words.next())? {
                    threads @ 1..=MAX_THREADS => self.threads = to_usize(threads),
                    other => return Err(Problem::Threads(other)),
                },
                _ => {
                    let step = Step::parse(word).map_err(|e| Problem::Spelling(word, e))?;
                    held = refusal(step)
                        .map_or_else(|| held_after(step, held), Err)
                        .map_err(|why| Problem::Impossible(word, why))?;
                    self.peak_pages = self.peak_pages.max(held);
                }
            }
        }
        self.steps().next().map(drop).ok_or(Problem::Empty)
    }
}

fn held_after(step: Step<'_>, held: usize) -> Result<usize, &'static str> {
    match step {
        Step::Fill(pages, _) | Step::Load(pages) => Ok(held.saturating_add(pages)),
        Step::Free => Ok(0),
        Step::Verify | Step::Run(..) | Step::Rewrite(_) if held == 0 => {
            Err("nothing is held; a fill must come first")
        }
        Step::Run(pattern, _) if pattern.hot_pages > held => {
            Err("the hot set is larger than what is held")
        }
        _ => Ok(held),
    }
}

fn number<'a>(option: &'a str, value: Option<&'a str>) -> Result<u64, Problem<'a>> {
    let value = value.ok_or(Problem::NoNumber(option))?;
    value.parse().map_err(|_| Problem::BadNumber(option, value))
}
