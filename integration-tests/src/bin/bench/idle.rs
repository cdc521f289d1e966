//! What the daemon and the pagers cost while their guests do nothing.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use bellows_integration_tests::MIB;
use serde_json::json;

use crate::rig::{Bench, cpu_time};

const GUESTS: usize = 100;
const SETTLING: Duration = Duration::from_secs(8);
const WATCHED: Duration = Duration::from_secs(30);

pub fn run(bench: &Bench) -> Result<()> {
    for (name, filled) in [("that fit", 8), ("at their limits", 48)] {
        let daemon = bench.daemon()?;
        let mut pagers = Vec::new();
        for index in 0..GUESTS {
            let request =
                json!({"name": format!("g{index}"), "memory": 64 * MIB, "dram": 40 * MIB});
            let mut vm = daemon.boot_bare(request, &format!("fill:size={filled}M wait"))?;
            pagers.push(vm.status()?.pager_pid);
        }
        thread::sleep(SETTLING);
        let read = || {
            let pagers = pagers.iter().map(|&pager| cpu_time(pager));
            anyhow::Ok([cpu_time(Some(daemon.pid()))?, pagers.sum::<Result<_>>()?])
        };
        let before = read()?;
        thread::sleep(WATCHED);
        let after = read()?;
        let [own, pagers] =
            [0, 1].map(|it| 100.0 * (after[it] - before[it]).div_duration_f64(WATCHED));
        println!(
            "{GUESTS} idle VMs {name}: {:.2}% of a core, of which the daemon takes {own:.2}% and the pagers {pagers:.2}%",
            own + pagers
        );
    }
    Ok(())
}
