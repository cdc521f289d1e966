//! Moving pages from the fast tier to the cold one.

use fail::fail_point;

use super::{Pending, Store};
use crate::checksum::Checksum;
use crate::cold::{Baler, Cluster};
use crate::entry::{Entry, Member};
use crate::{Codec, PageIndex, Result};

impl Store {
    /// Whether `page` is compressed by itself, and so could be made denser.
    pub fn is_fast(&self, page: PageIndex) -> bool {
        self.codec(page).is_some()
    }

    /// The codec of such a page.
    pub fn codec(&self, page: PageIndex) -> Option<Codec> {
        match self.table.get(page) {
            Ok(Entry::Compressed { codec, .. }) => Some(codec),
            _ => None,
        }
    }

    fn cluster_of(&self, page: PageIndex) -> Option<u32> {
        match self.table.get(page) {
            Ok(Entry::Cold { member, .. }) => Some(member.cluster),
            _ => None,
        }
    }

    /// Whether `page` is by itself or in a small cluster, and so would be denser in a full one.
    pub fn is_loose(&self, page: PageIndex) -> bool {
        let is_small = |cluster| self.cold.is_small(&self.arena, cluster);
        self.is_fast(page) || self.cluster_of(page).is_some_and(is_small)
    }

    /// How many pages are.
    pub fn loose_pages(&self) -> u64 {
        self.counts.compressed_pages - self.counts.cold_pages + self.cold.small_pages
    }

    /// Whether `page` is in a cluster that is fit for a bale. A store before version 3 has none.
    pub fn can_bale(&self, page: PageIndex) -> bool {
        (self.cluster_of(page)).is_some_and(|cluster| self.cold.can_bale(&self.arena, cluster))
    }

    /// Whether it is in a bale.
    pub fn is_baled(&self, page: PageIndex) -> bool {
        (self.cluster_of(page)).is_some_and(|cluster| self.cold.is_baled(cluster))
    }

    /// Fills `baler` with the clusters of `pages`, as far as it has room. They stay as they are until
    /// [`Store::commit_bale`]. Gathering again voids a bale that has not been committed.
    pub fn gather_bale(&mut self, baler: &mut Baler, pages: impl Iterator<Item = PageIndex>) {
        let clusters = pages.filter_map(|page| match self.table.get(page) {
            Ok(Entry::Cold { member, .. }) => Some(member.cluster),
            _ => None,
        });
        (self.cold).gather_bale(&self.arena, &mut self.decoder, baler, clusters);
    }

    /// Stores a bale that has been encoded, for those of its clusters that have not changed since they
    /// were gathered. Compaction then returns the space that they had.
    ///
    /// The arena grows by at most [`Baler::MAX_GROWTH_BYTES`]. Returns false, with nothing changed, if
    /// the bale is void or the cold tier has no room.
    pub fn commit_bale(&mut self, baler: &Baler) -> bool {
        self.cold.commit_bale(&mut self.arena, baler)
    }

    /// Fills `cluster` from `pages`, taking no more of them than it has room for. With `repack` a
    /// full one starts from what is still used of a cluster that has unused members, if it finds one.
    ///
    /// A page that the cold tier already has is made to share it at once. The rest stay as they are
    /// until [`Store::commit`]. Gathering again voids a cluster that has not been committed.
    pub fn gather(
        &mut self,
        cluster: &mut Cluster,
        pages: &mut impl Iterator<Item = PageIndex>,
        repack: bool,
    ) -> Result<()> {
        self.pending = Pending {
            ticket: self.pending.ticket + 1,
            ..Pending::default()
        };
        cluster.clear();
        cluster.ticket = self.pending.ticket;
        let small = cluster.is_small();
        if repack && !small {
            self.cold
                .reopen_stale(&self.arena, &mut self.decoder, cluster);
        }
        while let Some(position) = cluster.free_position()
            && let Some(page) = pages.next()
        {
            if !(self.is_fast(page) || !small && self.is_loose(page)) {
                continue;
            }
            self.read(page, &mut cluster.pages[position])?;
            let checksum = Checksum::of(&cluster.pages[position]);
            let twin = self.cold.find(
                &self.arena,
                &mut self.decoder,
                &cluster.pages[position],
                checksum.short(),
            );
            // An unused member of the cluster that is being rewritten is about to go. So is a small
            // cluster, when full ones are made.
            match twin.filter(|twin| {
                (Some(twin.cluster) != cluster.replaces || cluster.is_kept(twin.position))
                    && (small || !self.cold.is_small(&self.arena, twin.cluster))
            }) {
                Some(twin) => self.share(page, twin, checksum),
                None => {
                    cluster.add(position, checksum.short());
                    self.pending.cancel(page);
                    self.pending.pages[position] = Some((page, checksum));
                }
            }
        }
        Ok(())
    }

    /// Stores a cluster that has been encoded, for those of its pages that have not changed since
    /// they were gathered. Compaction then returns the space that they had.
    ///
    /// The arena grows by at most `budget` bytes, which is [`Cluster::MAX_GROWTH_BYTES`] or more.
    /// Returns false, with nothing changed, if the cluster is void or the cold tier has no room.
    pub fn commit(&mut self, cluster: &mut Cluster, budget: u64) -> bool {
        let Some(mut budget) = budget.checked_sub(Cluster::MAX_GROWTH_BYTES) else {
            return false;
        };
        if cluster.ticket != self.pending.ticket {
            return false;
        }
        fail_point!("recompress.encoded");
        self.pending.ticket += 1;
        let pages = std::mem::take(&mut self.pending.pages);
        let Some(id) = self.cold.write(&mut self.arena, cluster) else {
            return false;
        };
        fail_point!("recompress.written");
        for (position, (page, checksum)) in pages
            .into_iter()
            .enumerate()
            .filter_map(|(position, page)| Some((position, page?)))
        {
            let member = Member {
                cluster: id,
                position,
            };
            self.share(page, member, checksum);
            self.cold.remember(
                checksum.short(),
                member,
                self.counts.cold_pages,
                &mut budget,
            );
        }
        self.cold.free_if_unused(&mut self.arena, id);
        true
    }

    fn share(&mut self, page: PageIndex, member: Member, checksum: Checksum) {
        self.cold.add_user(&mut self.arena, member);
        fail_point!("recompress.sharing");
        self.replace(
            page,
            Entry::Cold {
                member,
                check: Checksum::bind_short(checksum.short(), page),
            },
        );
    }
}
