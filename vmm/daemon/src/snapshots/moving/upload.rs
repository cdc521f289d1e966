//! Sends what is written to it as the body of one request.

use std::convert::Infallible;
use std::io::{self, Write};

use anyhow::{Result, anyhow, ensure};
use axum::body::{Body, Bytes};
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::peer::{Answer, Connection, Peer};
use super::protocol::{Receipt, SILENCE};

const CHUNK_BYTES: usize = 256 << 10;

pub struct Upload<'a> {
    peer: &'a Peer,
    buffer: Vec<u8>,
    chunks: mpsc::Sender<Bytes>,
    answer: Option<JoinHandle<Result<Answer>>>,
    sent: Receipt,
}

impl<'a> Upload<'a> {
    pub fn begin(peer: &'a Peer, connection: Connection, path: &str) -> Result<Self> {
        let (chunks, mut receiver) = mpsc::channel(1);
        let stream = futures_util::stream::poll_fn(move |context| receiver.poll_recv(context));
        let body = Body::from_stream(stream.map(Ok::<Bytes, Infallible>));
        Ok(Self {
            peer,
            buffer: Vec::with_capacity(CHUNK_BYTES),
            chunks,
            answer: Some(peer.begin(connection, ("PUT", path), body)?),
            sent: Receipt::default(),
        })
    }

    fn send(&mut self) -> Result<()> {
        let chunk = std::mem::replace(&mut self.buffer, Vec::with_capacity(CHUNK_BYTES));
        self.sent.add(&chunk);
        let mut answer = (self.answer.take()).ok_or_else(|| anyhow!("the upload has failed"))?;
        let send = async {
            tokio::select! {
                early = &mut answer => Some(early),
                // With room for the next chunk, this one has been taken.
                Ok(_) = async {
                    self.chunks.send(chunk.into()).await.map_err(drop)?;
                    self.chunks.reserve().await.map_err(drop)
                } => None,
            }
        };
        if let Some(early) = self.peer.wait(SILENCE, send)? {
            return Err(anyhow!(early??.detail()));
        }
        self.answer = Some(answer);
        Ok(())
    }

    /// Ends the body, and returns once the other side has all of it as it was written.
    pub fn finish(mut self) -> Result<()> {
        self.send()?;
        drop(self.chunks);
        let answer = self.answer.expect("the last chunk was sent");
        let received: Receipt = self.peer.wait(SILENCE, answer)???.parse()?;
        ensure!(received == self.sent, "the snapshot was damaged on its way");
        Ok(())
    }
}

impl Write for Upload<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == CHUNK_BYTES {
            self.flush()?;
        }
        let length = bytes.len().min(CHUNK_BYTES - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..length]);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        (self.send()).map_err(|error| io::Error::other(format!("{error:#}")))
    }
}
