//! The command line, checked as a whole before anything runs.

use bellows_workload::Step;

const MAX_THREADS: u64 = 1024;

pub struct Plan<'a> {
    pub seed: u64,
    pub threads: usize,
    pub steps: Vec<Step<'a>>,
    /// The most pages held at any time.
    pub peak_pages: usize,
}

impl<'a> Plan<'a> {
    pub fn parse(args: &'a [String]) -> Result<Self, String> {
        let mut plan = Self {
            seed: 1,
            threads: 1,
            steps: Vec::new(),
            peak_pages: 0,
        };
        let mut held = 0;
        let mut args = args.iter();
        while let Some(arg) = args.next() {
            match arg.as_str() {
                "--seed" => plan.seed = number(arg, args.next())?,
                "--threads" => match number(arg, args.next())? {
                    threads @ 1..=MAX_THREADS => plan.threads = threads as usize,
                    other => {
                        return Err(format!("--threads takes 1 to {MAX_THREADS}, not {other}"));
                    }
                },
                word => {
                    let step = Step::parse(word).map_err(|e| format!("{word}: {e}; see --help"))?;
                    held = held_after(step, held).map_err(|e| format!("{word}: {e}"))?;
                    plan.peak_pages = plan.peak_pages.max(held);
                    plan.steps.push(step);
                }
            }
        }
        if plan.steps.is_empty() {
            return Err("no steps given; see --help".into());
        }
        Ok(plan)
    }
}

fn held_after(step: Step<'_>, held: usize) -> Result<usize, &'static str> {
    match step {
        Step::Fill(pages, _) => Ok(held.saturating_add(pages)),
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

fn number(option: &str, value: Option<&String>) -> Result<u64, String> {
    let value = value.ok_or_else(|| format!("{option} needs a number"))?;
    value
        .parse()
        .map_err(|_| format!("{option} needs a number, not {value:?}"))
}
