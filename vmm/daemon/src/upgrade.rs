//! Moves running VMs to pagers of another program.

use std::sync::Arc;

use bellows_api::{Event, Refusal, Upgrade, Upgraded, check_absolute, conflict, invalid};
use bellows_policy::Objectives;
use bellows_runtime::Program;

use crate::daemon::{Daemon, unless_out_of_files};

impl Daemon {
    /// Replaces one block's pager after another, and stops at the first that fails.
    pub fn upgrade(&self, request: Upgrade) -> Result<Upgraded, Refusal> {
        let _alone = (self.upgrading.try_lock())
            .ok_or_else(|| conflict(None, "another upgrade is under way"))?;
        let path = (request.pager).unwrap_or_else(|| self.settings.program.clone());
        check_absolute("pager", &path)?;
        let unfit = |why: anyhow::Error| {
            unless_out_of_files(invalid("pager", format!("cannot use {path:?}: {why:#}")))
        };
        let program = Program::open(&path).map_err(|error| unfit(error.into()))?;
        program.spawn(Objectives::new(0), None).map_err(unfit)?;

        let mut blocks = Vec::new();
        // A block that starts meanwhile has the old program, and is found on the next round.
        while let Some((name, block)) = {
            let books = self.books.lock();
            let waiting = (books.active.iter()).filter(|(name, _)| !blocks.contains(*name));
            let next = waiting.min_by_key(|(name, _)| *name);
            next.map(|(name, block)| (name.clone(), Arc::clone(block)))
        } {
            block.upgrade(program.clone()).map_err(|error| {
                let moved = blocks.len();
                let detail = format!(
                    "block {name:?} stays with the old program ({moved} had moved): {error:#}"
                );
                conflict("pager", detail)
            })?;
            self.announce(Event::PagerUpgraded {
                block: name.clone(),
            });
            blocks.push(name);
        }
        self.launcher.set_program(program);
        Ok(Upgraded {
            pager: path,
            blocks,
        })
    }
}
