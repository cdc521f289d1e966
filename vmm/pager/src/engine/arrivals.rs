//! A guest's pages that couriers are bringing in. They count as away until their errand is back.

use std::sync::Arc;

use super::errand::Pages;
use super::ticket::Ticket;

/// No page is in two errands.
#[derive(Default)]
pub(super) struct Arrivals(Vec<(Pages, Option<Arc<Ticket>>)>);

impl Arrivals {
    /// An errand that installs its pages by itself has a ticket.
    pub fn begin(&mut self, pages: Pages, ticket: Option<Arc<Ticket>>) {
        self.0.push((pages, ticket));
    }

    pub fn end(&mut self, pages: &Pages) {
        self.0.retain(|(other, _)| other[0] != pages[0]);
    }

    pub fn has(&self, page: u32) -> bool {
        (self.0.iter()).any(|(pages, _)| pages.binary_search(&page).is_ok())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn tickets(&self) -> impl Iterator<Item = &Ticket> + Clone {
        self.0.iter().filter_map(|(_, ticket)| ticket.as_deref())
    }
}
