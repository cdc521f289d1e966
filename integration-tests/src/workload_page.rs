//! The workload's pages, made on the host.

use bellows_workload::{Data, Header, Place};

use crate::PAGE_LEN;

/// Page number `page`, as a guest with seed 1 first writes it.
pub fn workload_page(place: Place, data: Data, page: u64) -> [u8; PAGE_LEN] {
    let header = Header {
        place,
        seed: 1,
        page,
        version: 0,
        data,
    };
    let mut words = [0; PAGE_LEN / 8];
    header.write(&mut words);
    bytemuck::cast(words)
}
