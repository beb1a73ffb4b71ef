//! A TCP connection between rank 0 and another rank, and the notices that cross it.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use crate::limits::MAX_RANKS;

/// Fits one count for each rank. Longer text is cut.
const LONGEST_BODY: usize = MAX_RANKS * size_of::<u64>();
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
    /// How many messages `rank` exchanged with each rank, starting at the notice's receiver.
    Left {
        rank: usize,
        messages: Vec<u64>,
    },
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
            Notice::Left { rank, messages } => {
                (b"RAby", *rank, messages.iter().flat_map(|count| count.to_le_bytes()).collect())
            }
        };
        body.truncate(LONGEST_BODY);
        let header = [*kind, (rank as u32).to_le_bytes(), (body.len() as u32).to_le_bytes()];
        (&self.0).write_all(&[header.as_flattened(), &body].concat())
    }

    /// `patience` bounds each silence.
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
            b"RAby" => {
                let counts = body.as_chunks().0.iter().copied().map(u64::from_le_bytes);
                Notice::Left { rank, messages: counts.collect() }
            }
            _ => return Err(garbled()),
        })
    }

    /// Also ends a `receive` on another thread.
    pub fn close(&self) {
        _ = self.0.shutdown(Shutdown::Both);
    }
}
