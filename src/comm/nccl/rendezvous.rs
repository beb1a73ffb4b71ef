//! How processes find each other: all connect to rank 0, which hands out NCCL's id.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use super::NcclId;
use super::launch::Launch;
use super::wire::{Notice, Wire};
use crate::comm::failure;
use crate::{Error, Result};

const ACCEPT_INTERVAL: Duration = Duration::from_millis(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// For one attempt to connect, and for the answer to a greeting.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Lets rank 0's verdict, which names the missing ranks, arrive before the others' own.
const VERDICT_DELAY: Duration = Duration::from_secs(1);

/// Connections by the rank at their other end.
pub(super) type Wires = BTreeMap<usize, Wire>;

pub(super) fn meet(launch: &Launch, deadline: Duration) -> Result<(NcclId, Wires)> {
    let Some((host, port)) = &launch.address else { return Ok((NcclId::new()?, Wires::new())) };
    if launch.rank > 0 {
        return join(launch, (host, *port), deadline);
    }
    let id = NcclId::new()?;
    let listener = listen(host, *port).map_err(|error| {
        let advice = "check MASTER_ADDR, or set RINGATTN_PORT to a free port";
        Error::Communication(format!("cannot listen on {host}:{port} ({error}): {advice}"))
    })?;
    Ok((id, gather(launch, &listener, id, deadline)?))
}

fn listen(host: &str, port: u16) -> io::Result<TcpListener> {
    let address = (host, port).to_socket_addrs()?.next().ok_or(ErrorKind::AddrNotAvailable)?;
    // A machine's own name often resolves to loopback on that machine alone. So rank 0 listens on
    // all interfaces, unless the host is spelled as a loopback address.
    let is_private = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let interface: IpAddr = match address {
        _ if is_private => address.ip(),
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    TcpListener::bind((interface, port))
}

/// Rank 0's side of the rendezvous. It tells the ranks that joined the outcome, good or bad.
fn gather(
    launch: &Launch,
    listener: &TcpListener,
    id: NcclId,
    deadline: Duration,
) -> Result<Wires> {
    let mut wires = Wires::new();
    let outcome = admit_all(launch, listener, deadline, &mut wires);
    let notice = match &outcome {
        Ok(()) => Notice::Start(id.to_bytes().into()),
        Err(error) => Notice::Failed { rank: 0, reason: error.to_string() },
    };
    // A rank that has died meanwhile is found when its wire is first read.
    wires.values().for_each(|wire| _ = wire.send(&notice));
    outcome.map(|()| wires)
}

fn admit_all(
    launch: &Launch,
    listener: &TcpListener,
    deadline: Duration,
    wires: &mut Wires,
) -> Result<()> {
    let broken =
        |error| Error::Communication(format!("cannot accept a rank's connection: {error}"));
    let started = Instant::now();
    let (arrived, arrivals) = mpsc::channel();
    listener.set_nonblocking(true).map_err(broken)?;
    while wires.len() + 1 < launch.ranks {
        match listener.accept() {
            Ok((stream, _)) => {
                // Each greeting gets a thread, so that a silent connection holds up no rank.
                let (launch, arrived) = (launch.clone(), arrived.clone());
                let greet = move || greet(&launch, stream).map(|arrival| arrived.send(arrival));
                thread::Builder::new().spawn(greet).map_err(broken)?;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => thread::sleep(ACCEPT_INTERVAL),
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => return Err(broken(error)),
        }
        for (rank, wire) in arrivals.try_iter() {
            if let Some(twin) = wires.insert(rank, wire) {
                let advice = "if two jobs share this port, give each its own RINGATTN_JOB";
                let error =
                    Error::Communication(format!("two processes are rank {rank}: {advice}"));
                _ = twin.send(&Notice::Failed { rank: 0, reason: error.to_string() });
                return Err(error);
            }
        }
        if started.elapsed() > deadline && wires.len() + 1 < launch.ranks {
            let missing = (1..launch.ranks).filter(|rank| !wires.contains_key(rank));
            return Err(failure::timeout(missing, deadline));
        }
    }
    Ok(())
}

/// Exchanges greetings, and returns `None` unless the other end is another rank of this job.
fn greet(launch: &Launch, stream: TcpStream) -> Option<(usize, Wire)> {
    let wire = Wire::new(stream).ok()?;
    wire.send(&hello(launch)).ok()?;
    let Notice::Hello { rank, job } = wire.receive(Some(HANDSHAKE_TIMEOUT)).ok()? else {
        return None;
    };
    (job == identity(launch) && (1..launch.ranks).contains(&rank)).then_some((rank, wire))
}

fn join(launch: &Launch, address: (&str, u16), deadline: Duration) -> Result<(NcclId, Wires)> {
    let host = format!("rank 0 at {}:{}", address.0, address.1);
    let timeout = |waiting_for| Error::Timeout { waiting_for, deadline };
    let lost = |error: io::Error| match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => timeout(host.clone()),
        ErrorKind::InvalidData => Error::Communication(format!("that is not {host}: {error}")),
        _ => failure::of_rank(0, &failure::VANISHED),
    };
    let started = Instant::now();
    let stream = loop {
        match connect(address, deadline.min(HANDSHAKE_TIMEOUT)) {
            Ok(stream) => break stream,
            Err(error) if started.elapsed() > deadline => {
                return Err(timeout(format!("{host} ({error})")));
            }
            Err(_) => thread::sleep(RETRY_INTERVAL),
        }
    };
    let wire = Wire::new(stream).map_err(lost)?;
    let patience = Some(deadline.saturating_add(VERDICT_DELAY));
    let garbled = || lost(ErrorKind::InvalidData.into());
    match wire.receive(patience).map_err(lost)? {
        Notice::Hello { job, .. } if job == identity(launch) => {}
        Notice::Hello { job, .. } => {
            let own = identity(launch);
            let problem = format!("{host} belongs to another job ({job}) than this rank ({own})");
            return Err(Error::Communication(problem));
        }
        _ => return Err(garbled()),
    }
    wire.send(&hello(launch)).map_err(lost)?;
    match wire.receive(patience).map_err(lost)? {
        Notice::Start(id) => {
            let id = NcclId::from_bytes(id.try_into().map_err(|_| garbled())?);
            Ok((id, Wires::from([(0, wire)])))
        }
        Notice::Failed { rank, reason } => Err(Error::RankFailed { rank, reason }),
        _ => Err(garbled()),
    }
}

/// Resolves the name each time, as a cluster may publish it only once rank 0 is up.
fn connect(address: (&str, u16), timeout: Duration) -> io::Result<TcpStream> {
    let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
    for candidate in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&candidate, timeout));
    }
    let stream = outcome?;
    // With nobody listening yet, TCP can connect a socket to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}

fn hello(launch: &Launch) -> Notice {
    Notice::Hello { rank: launch.rank, job: identity(launch) }
}

fn identity(launch: &Launch) -> String {
    format!("ringattn {}, {}", env!("CARGO_PKG_VERSION"), launch.job)
}
