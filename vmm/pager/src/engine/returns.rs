//! Takes in the errands that couriers have done.

use super::block::Block;
use super::couriers::Couriers;
use super::errand::Errand;
use super::{capturing, fetching, frames, loading};
use crate::error::Result;

/// Books those that `next` gives: [`Couriers::finished`] or [`Couriers::wait`].
pub(super) fn collect(block: &mut Block, next: fn(&mut Couriers) -> Option<Errand>) -> Result<()> {
    while let Some(errand) = next(&mut block.couriers) {
        match errand {
            Errand::Fetch(owner, fetch) => {
                fetching::finish(block, block.guests.owner(owner), fetch)
            }
            Errand::Load(owner, load) => loading::finish(block, block.guests.owner(owner), load),
            Errand::Join(owner, join) => frames::finish(block, block.guests.owner(owner), &join)?,
            Errand::Spill(owner, writing, kit) => {
                let (now, index) = (block.clock(), block.guests.owner(owner));
                let table = &mut block.guests[index].pages;
                block.states.end_spill(table, &writing, &kit.buffer, now)?;
                block.kits.put_back(kit);
            }
            Errand::Copy(owner, load) => {
                let index = block.guests.owner(owner);
                capturing::finish_loading(block, index, load);
            }
            Errand::Read(reading) => {
                let mut origins = block.origins.iter().map(|it| it.borrow_mut());
                let origin = origins.find(|it| it.has_begun(&reading));
                (origin.expect("it outlives its errands"))
                    .end_reading(reading, &mut block.states.budget);
            }
            Errand::FirstAid(_) => unreachable!("whoever sends it waits for it"),
        }
    }
    Ok(())
}
