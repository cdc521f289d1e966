//! The reader's end of a copy of a VM's memory: it compresses what was in RAM, and writes the snapshot.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::sync_channel;
use std::thread;

use bellows_compressor::snapshot::{Mark, Packer, Shipment, Writer};

use crate::error::{During, Error, Result};

/// Far more than a pager sends at a time.
const MAX_SHIPMENT_BYTES: usize = 16 << 20;
/// More threads than this would wait for the pager.
const MAX_PACKERS: usize = 4;

/// A copy that a pager has been [asked for](crate::Pager::start_copy). Dropping it calls it off.
pub struct Copy(pub(crate) UnixStream);

/// How a copy is getting on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyNews {
    /// So many pages are still to be looked at, if none changes.
    Left(u32),
    /// Pause the guest and its devices, on another thread, and then call [`Copy::finish`].
    Ready,
}

impl Copy {
    /// Returns once `writer` has every page as it is since [`Self::finish`].
    pub fn receive<W: Write>(
        &self,
        writer: &mut Writer<W>,
        mut tell: impl FnMut(CopyNews),
    ) -> Result<()> {
        let count = thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MAX_PACKERS);
        thread::scope(|scope| {
            let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
            for _ in 0..count {
                let ((input, shipments), (packed, output)) = (sync_channel(1), sync_channel(1));
                let mut packer = Packer::new()?;
                scope.spawn(move || {
                    let mut shipments = shipments.into_iter();
                    shipments.try_for_each(|it: Shipment| packed.send(packer.pack(&it)).ok())
                });
                inputs.push(input);
                outputs.push(output);
            }
            // Shipments go to the packers in turn and are collected in turn, so they keep their order.
            scope.spawn(move || {
                let mut inputs = inputs.iter().cycle();
                inputs.try_for_each(|input| input.send(self.next_shipment().ok()?).ok())
            });
            let mut write = || {
                for packed in outputs.iter().cycle().map_while(|it| it.recv().ok()) {
                    for mark in writer.append(&packed?)? {
                        match mark {
                            Mark::Left(pages) => tell(CopyNews::Left(pages)),
                            Mark::WorkingSet => {}
                            Mark::Ready => writer.flush().map(|()| tell(CopyNews::Ready))?,
                            Mark::End => return Ok(()),
                            Mark::Failed(reason) => return Err(Error::Refused(reason)),
                        }
                    }
                }
                let reason = "it ended, rebooted or lost its pager while its memory was copied";
                Err(Error::Refused(reason.to_owned()))
            };
            let written = write();
            self.cancel();
            written
        })
    }

    fn next_shipment(&self) -> io::Result<Shipment> {
        let mut length = [0; 4];
        (&self.0).read_exact(&mut length)?;
        let mut bytes = vec![0; MAX_SHIPMENT_BYTES.min(u32::from_le_bytes(length) as usize)];
        (&self.0).read_exact(&mut bytes)?;
        Ok(bytes.into())
    }

    /// Says that nothing will change the guest's memory until the copy is whole.
    pub fn finish(&self) -> Result<()> {
        (&self.0).write_all(&[1]).during("reach the pager")
    }

    /// Makes [`Self::receive`] fail.
    pub fn cancel(&self) {
        // It fails only if the pager has hung up already.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}
