//! A count of the disks' cached pages, made a part at a time so that large disks cost no more.

use super::disk::Disk;

/// The disks are taken end to end.
#[derive(Default)]
pub struct Census {
    /// How far this pass has come, and what it has found.
    position: u64,
    found: u64,
    /// What the last whole pass found.
    total: u64,
}

impl Census {
    /// Looks at the next `bytes` of the disks, and returns the best figure that there is.
    pub fn advance(&mut self, disks: &[Disk], bytes: u64) -> u64 {
        let (part, mut start) = (self.position..self.position + bytes, 0);
        for disk in disks {
            let within = |at: u64| at.saturating_sub(start).min(disk.bytes());
            self.found += disk.cached_bytes(within(part.start)..within(part.end));
            start += disk.bytes();
        }
        self.position = part.end;
        if self.position >= start {
            (self.position, self.total) = (0, std::mem::take(&mut self.found));
        }
        self.total.max(self.found)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;
    use std::process::Command;

    use bellows_api::MIB;

    use super::*;

    /// A sparse file on tmpfs, whose cache is exactly what was written.
    fn image(size: u64, written_at: &[u64]) -> File {
        let file = tempfile::tempfile_in("/dev/shm").unwrap();
        file.set_len(size).unwrap();
        for &offset in written_at {
            file.write_all_at(&vec![1; 2 << 20], offset).unwrap();
        }
        file
    }

    #[test]
    fn each_disk_is_counted_once_and_a_huge_one_in_parts() {
        let (small, huge) = (image(8 * MIB, &[0]), image(1 << 42, &[0, 16 * MIB]));
        let mut holder = Command::new("sleep");
        holder.arg("60").stdin(small.try_clone().unwrap());
        let mut holder = holder.stdout(small).stderr(huge).spawn().unwrap();
        let mut disks = Disk::all_cached(holder.id(), true);
        let sizes: Vec<_> = disks.iter().map(Disk::bytes).collect();
        let mut census = Census::default();
        let mut figures = vec![];
        figures.extend([0; 3].map(|_| census.advance(&disks, 12 * MIB) / MIB));
        disks.truncate(1);
        figures.extend([0; 2].map(|_| census.advance(&disks, 12 * MIB) / MIB));
        holder.kill().and(holder.wait()).unwrap();
        assert_eq!(sizes, [8 * MIB, 1 << 42]);
        assert_eq!(figures, [4, 4, 6, 6, 2]);
    }
}
