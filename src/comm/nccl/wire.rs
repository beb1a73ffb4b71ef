//! A TCP connection between rank 0 and another rank, and the notices that cross it.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use super::NcclId;
use crate::limits::MAX_RANKS;

/// Fits an id, and a count for each rank. Longer text is cut.
const LONGEST_BODY: usize = NcclId::BYTES + MAX_RANKS * size_of::<[u64; 2]>();
/// Notices are small, so a write blocks only if the other end is gone.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Notice {
    /// Rank 0 speaks first, so that nothing is ever sent to a stranger. The other answers in kind.
    Hello {
        rank: usize,
        job: String,
    },
    /// All ranks have joined. Holds NCCL's id.
    Start(Vec<u8>),
    Failed {
        rank: usize,
        reason: String,
    },
    /// `rank` has dropped a communicator. `messages` pairs each peer with the number of messages
    /// that `rank` exchanged with it. Rank 0 is sent all pairs, and forwards to each peer its own.
    Left {
        rank: usize,
        id: NcclId,
        messages: Vec<[u64; 2]>,
    },
    /// The sender has dropped all its communicators, and closes the connection.
    Goodbye,
}

pub(super) struct Wire(TcpStream);

impl Wire {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(WRITE_TIMEOUT))?;
        Ok(Self(stream))
    }

    pub fn send(&self, notice: &Notice) -> io::Result<()> {
        let (kind, rank, mut body) = match notice {
            Notice::Hello { rank, job } => (b"RAhi", *rank, job.clone().into_bytes()),
            Notice::Start(id) => (b"RAgo", 0, id.clone()),
            Notice::Failed { rank, reason } => (b"RAno", *rank, reason.clone().into_bytes()),
            Notice::Left { rank, id, messages } => {
                let counts = messages.as_flattened().iter().flat_map(|word| word.to_le_bytes());
                (b"RAlv", *rank, id.to_bytes().into_iter().chain(counts).collect())
            }
            Notice::Goodbye => (b"RAby", 0, Vec::new()),
        };
        body.truncate(LONGEST_BODY);
        let header = [*kind, (rank as u32).to_le_bytes(), (body.len() as u32).to_le_bytes()];
        (&self.0).write_all(&[header.as_flattened(), &body].concat())
    }

    /// Waits for the next notice. Fails if no byte arrives for as long as `patience`.
    pub fn receive(&self, patience: Option<Duration>) -> io::Result<Notice> {
        let garbled = || io::Error::new(ErrorKind::InvalidData, "it does not speak this protocol");
        self.0.set_read_timeout(patience)?;
        let mut header = [[0; 4]; 3];
        (&self.0).read_exact(header.as_flattened_mut())?;
        let [_, rank, length] = header.map(|word| u32::from_le_bytes(word) as usize);
        if length > LONGEST_BODY {
            return Err(garbled());
        }
        let mut body = vec![0; length];
        (&self.0).read_exact(&mut body)?;
        let text = || String::from_utf8_lossy(&body).into_owned();
        Ok(match &header[0] {
            b"RAhi" => Notice::Hello { rank, job: text() },
            b"RAgo" => Notice::Start(body),
            b"RAno" => Notice::Failed { rank, reason: text() },
            b"RAlv" => {
                let (&id, counts) = body.split_first_chunk().ok_or_else(garbled)?;
                let pairs = counts.as_chunks().0.as_chunks().0;
                let messages = pairs.iter().map(|pair| pair.map(u64::from_le_bytes)).collect();
                Notice::Left { rank, id: NcclId::from_bytes(id), messages }
            }
            b"RAby" => Notice::Goodbye,
            _ => return Err(garbled()),
        })
    }

    /// Closes the connection, which also ends a `receive` on another thread.
    pub fn close(&self) {
        _ = self.0.shutdown(Shutdown::Both);
    }
}
