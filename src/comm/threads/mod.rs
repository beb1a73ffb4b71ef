//! Ranks as threads of one process.

mod board;
mod room;

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use room::{Member, Room};

use super::failure::{self, DEFAULT_DEADLINE};
use super::{Communicator, Exchange, Incoming, Outgoing};
use crate::{Device, Error, Result, Tensor, limits};

/// One rank of a group of threads, which may share the CPU or a GPU, or have a GPU each.
///
/// Clones are the same rank. If a rank aborts, panics, leaves while another awaits it, or misses the
/// deadline, every call on every rank fails from then on, with an error that names it.
#[derive(Clone)]
pub struct Threads {
    member: Arc<Member>,
    rank: usize,
    /// The endpoint of each rank of the group.
    endpoints: Arc<[usize]>,
}

impl Threads {
    /// One communicator for each of `ranks` threads, in rank order. They wait ten minutes at most.
    pub fn new(ranks: usize) -> Result<Vec<Self>> {
        Self::with_deadline(ranks, DEFAULT_DEADLINE)
    }

    /// As [`new`](Self::new), but an exchange fails once it has waited for `deadline`.
    pub fn with_deadline(ranks: usize, deadline: Duration) -> Result<Vec<Self>> {
        failure::check_deadline(deadline)?;
        limits::check_rank_count("ranks", ranks)?;
        let (room, endpoints) = (Room::new(deadline), Arc::from_iter(0..ranks));
        let join =
            |rank| Self { member: Member::new(&room, rank), rank, endpoints: endpoints.clone() };
        Ok((0..ranks).map(join).collect())
    }

    /// A communicator of the ranks that pass the same `group`, in their present order. Collective.
    ///
    /// It shares this one's fate: a failure in either fails both, and names ranks as the first,
    /// unsplit communicator does.
    pub fn split(&self, group: usize) -> Result<Self> {
        let member = Member::new(&self.member.room, self.member.world_rank);
        let all =
            self.all_gather([group, member.endpoint]).inspect_err(|cause| self.abort(cause))?;
        let endpoints =
            all.iter().filter(|[theirs, _]| *theirs == group).map(|&[_, endpoint]| endpoint);
        let rank = all[..self.rank].iter().filter(|[theirs, _]| *theirs == group).count();
        Ok(Self { member, rank, endpoints: endpoints.collect() })
    }

    /// Gives every rank each rank's pair of numbers. Rank 0 collects them and sends out the table.
    fn all_gather(&self, mine: [usize; 2]) -> Result<Vec<[usize; 2]>> {
        const TAG: u64 = u64::from_be_bytes(*b"split...");
        let to_tensor = |pairs: &[[usize; 2]]| {
            let words = bytemuck::cast_slice::<_, f32>(pairs);
            Tensor::from_slice(&Device::cpu(), words, [words.len()])
        };
        let from_tensor = |tensor: &Tensor| {
            let mut pairs = vec![mine; tensor.shape()[0] * size_of::<f32>() / size_of_val(&mine)];
            bytemuck::cast_slice_mut(&mut pairs).copy_from_slice(&tensor.to_vec::<f32>()?);
            Ok(pairs)
        };
        let send = |sends: Vec<Outgoing<'_>>| self.exchange(Exchange::new(TAG, sends, Vec::new()));
        let receive = |peer, tensor: &mut Tensor| {
            self.exchange(Exchange::new(TAG, Vec::new(), vec![Incoming::new(peer, tensor)?]))
        };
        if self.rank > 0 {
            let mut all = to_tensor(&vec![mine; self.size()])?;
            send(vec![Outgoing::new(0, &to_tensor(&[mine])?)?])?;
            receive(0, &mut all)?;
            return from_tensor(&all);
        }
        let (mut all, mut theirs) = (vec![mine], to_tensor(&[mine])?);
        for peer in 1..self.size() {
            receive(peer, &mut theirs)?;
            all.extend(from_tensor(&theirs)?);
        }
        let table = to_tensor(&all)?;
        let sends = (1..self.size()).map(|peer| Outgoing::new(peer, &table));
        send(sends.collect::<Result<_>>()?).map(|()| all)
    }

    /// Runs `body` on `ranks` threads, and returns the results in rank order.
    ///
    /// A rank leaves the group, and those split from it, when its `body` returns. If ranks fail,
    /// the error is that of the one that failed first. A panic stops the other ranks and is then
    /// resumed.
    ///
    /// ```
    /// use ringattn::{Communicator, Error, Threads};
    ///
    /// let ranks = Threads::run(3, |communicator| Ok::<_, Error>(communicator.rank()))?;
    /// assert_eq!(ranks, [0, 1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run<T, E>(ranks: usize, body: impl Fn(Self) -> Result<T, E> + Sync) -> Result<Vec<T>, E>
    where
        T: Send,
        E: From<Error> + Display + Send,
    {
        let communicators = Self::new(ranks)?;
        let room = communicators[0].member.room.clone();
        let run_rank = |communicator: Self| {
            let member = &communicator.member;
            let outcome = catch_unwind(AssertUnwindSafe(|| body(communicator.clone())));
            match &outcome {
                Ok(Ok(_)) => room.dismiss(member.world_rank),
                Ok(Err(error)) => member.abort(error),
                Err(_) => member.abort(&failure::PANICKED),
            }
            outcome
        };
        let mut outcomes = std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (rank, communicator) in communicators.into_iter().enumerate() {
                let builder = std::thread::Builder::new().name(format!("rank {rank}"));
                let thread = builder.spawn_scoped(scope, || run_rank(communicator));
                threads.push(thread.map_err(|error| {
                    Error::Unavailable(format!("a thread for rank {rank}: {error}"))
                })?);
            }
            Ok(Vec::from_iter(threads.into_iter().map(|thread| thread.join()?)))
        })?;

        // The rank that failed first moves to the front, so that its error or panic is the one
        // reported, and not another rank's report of it. A failing rank drops the groups that it
        // split before it returns its error, so another may well see it leave first.
        let first = room.suspects().find(|&rank| !matches!(outcomes[rank], Ok(Ok(_)))).unwrap_or(0);
        outcomes.rotate_left(first);
        let results: Result<Vec<_>, _> = outcomes.into_iter().collect();
        let results = results.unwrap_or_else(|panic| resume_unwind(panic));
        let mut values = results.into_iter().collect::<Result<Vec<T>, E>>()?;
        values.rotate_right(first);
        Ok(values)
    }
}

impl Communicator for Threads {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.endpoints.len()
    }

    fn exchange(&self, mut exchange: Exchange<'_>) -> Result<()> {
        let outcome = failure::check_messages(&exchange, self).and_then(|()| {
            let sends = exchange.sends.iter_mut().map(|outgoing| &mut outgoing.0);
            let receives = exchange.receives.iter_mut().map(|incoming| &mut incoming.0);
            sends.chain(receives).for_each(|message| message.peer = self.endpoints[message.peer]);
            self.member.exchange(exchange)
        });
        outcome.inspect_err(|cause| self.abort(cause))
    }

    fn check(&self) -> Result<()> {
        self.member.check()
    }

    fn abort(&self, cause: &Error) {
        self.member.fail_with(cause);
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.member.abort(&failure::PANICKED);
        }
    }
}

impl std::fmt::Debug for Threads {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Threads").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
