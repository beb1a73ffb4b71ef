//! What only `Threads` can notice or do.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::Group;

type Half<'a> = &'a (dyn Fn(&Threads) -> Result<Vec<Vec<u8>>> + Sync);

fn pair(halves: [Half<'_>; 2]) -> Vec<Result<Vec<Vec<u8>>>> {
    let ranks = Threads::with_deadline(2, LONG).unwrap();
    on_threads(&ranks, |communicator| halves[communicator.rank()](communicator))
}

#[test]
fn tags_sizes_and_order_are_compared() {
    let cpu = Device::cpu();
    let send: Half = &|rank| exchange_on(&cpu, rank, 1, &[(1, &[0; 4])], &[]);
    for (tag, bytes, words) in [(2, 4, "which call"), (1, 8, "4 bytes were sent and 8 expected")] {
        let outcomes = pair([send, &|rank| exchange_on(&cpu, rank, tag, &[], &[(0, bytes)])]);
        assert!(matches!(outcomes[1], Err(Error::Disagreement { rank: 0, .. })), "{outcomes:?}");
        assert_says(&outcomes[0], &["rank 1 failed", words]);
    }
    for outcome in pair([send, &|rank| exchange_on(&cpu, rank, 1, &[(0, &[0; 4])], &[])]) {
        assert_says(&outcome, &["each waits for the other"]);
    }
}

#[test]
fn a_clone_used_from_two_threads_is_refused() {
    let ranks = Threads::with_deadline(2, LONG).unwrap();
    for outcome in on_threads([ranks[0].clone(), ranks[0].clone()], |rank| ring_step(&rank)) {
        assert_says(&outcome, &["two threads"]);
    }
    assert_says(&ranks[1].check(), &["rank 0 failed", "two threads"]);
}

#[test]
fn the_deadline_blames_the_end_of_a_chain() {
    let ranks = Threads::with_deadline(3, SHORT).unwrap();
    let outcomes = on_threads(&ranks[..2], |rank| {
        exchange_on(&Device::cpu(), rank, 0, &[], &[(rank.rank() + 1, 1)])
    });
    let timeout = Error::Timeout { waiting_for: "rank 2".into(), deadline: SHORT };
    assert_eq!(outcomes, vec![Err(timeout); 2]);
}

/// An abort lands at a random point of an exchange. A source that was reused too early would
/// arrive as 0xEE.
fn assert_aborts_never_corrupt(devices: [Device; 2], rounds: u64) {
    let data = [5; 1 << 12];
    for round in 0..rounds {
        let ranks = Threads::with_deadline(3, LONG).unwrap();
        let outcomes = on_threads(&ranks, |communicator| {
            let rank = communicator.rank();
            if rank == 2 {
                std::thread::sleep(Duration::from_micros(100 + 20 * round));
                communicator.abort(&Error::Unsupported("enough".into()));
                return communicator.check();
            }
            loop {
                let (sends, receives) = ([(1 - rank, &data[..])], [(1 - rank, data.len())]);
                assert_eq!(
                    exchange_on(&devices[rank], communicator, 0, &sends, &receives)?,
                    [data]
                );
            }
        });
        outcomes.iter().for_each(|outcome| assert_says(outcome, &["enough"]));
    }
}

#[test]
fn aborts_never_corrupt_on_the_cpu() {
    assert_aborts_never_corrupt([Device::cpu(), Device::cpu()], 200);
}

/// The emulator runs each copy as late as events allow, and refuses freed memory.
#[cfg(feature = "emulator")]
#[test]
fn aborts_never_corrupt_on_deferred_streams() {
    let emulated = || Device::emulated(crate::Family::Sm90).unwrap();
    assert_aborts_never_corrupt([emulated(), emulated()], 50);
    let shared = emulated();
    assert_aborts_never_corrupt([shared.clone(), shared], 50);
}

#[cfg(feature = "emulator")]
#[test]
fn devices_of_different_kinds_are_refused() {
    let emulated = Device::emulated(crate::Family::Sm90).unwrap();
    let outcomes =
        pair([&|rank| exchange_on(&Device::cpu(), rank, 0, &[(1, &[1])], &[]), &|rank| {
            exchange_on(&emulated, rank, 0, &[], &[(0, 1)])
        }]);
    outcomes.iter().for_each(|outcome| assert_says(outcome, &["the kind of device"]));
}

#[test]
fn run_returns_the_cause_and_not_its_echoes() {
    let outcome = Threads::run(4, |communicator| match communicator.rank() {
        2 => anyhow::bail!("no such file"),
        _ => Ok(step_until_failure(&communicator)?),
    });
    assert_eq!(outcome.unwrap_err().to_string(), "no such file");
    assert_eq!(Threads::run(4, |communicator| ring_step(&communicator)), Ok(vec![3, 0, 1, 2]));
}

#[test]
#[should_panic = "the first cause"]
fn run_resumes_the_first_panic() {
    _ = Threads::run(3, |communicator| {
        assert!(communicator.rank() != 1, "the first cause");
        ring_step(&communicator).unwrap();
        Ok::<_, Error>(())
    });
}

#[test]
fn run_sees_a_rank_leave_although_its_result_holds_a_clone() {
    let outcome = Threads::run(2, |communicator| match communicator.rank() {
        0 => ring_step(&communicator).map(|_| communicator),
        _ => Ok(communicator),
    });
    assert_says(&outcome, &["rank 1 failed: it left"]);
}

#[test]
fn a_split_keeps_the_order_of_ranks_and_may_be_split_again() {
    let outcomes = Threads::run(7, |world| {
        let group = world.split([usize::MAX, 0][world.rank() % 2])?;
        let pair = group.split(group.rank() / 2)?;
        let mut sums = [[world.rank() as f64]; 3];
        for (communicator, sum) in [&pair, &world, &group].into_iter().zip(&mut sums) {
            Group::new(Device::cpu(), communicator.clone())?.sum_scalars(sum)?;
        }
        Ok::<_, Error>((group.rank(), pair.size(), sums.map(|[sum]| sum as usize)))
    });
    let expected = (0..7).map(|rank| {
        (
            rank / 2,
            if rank == 5 { 1 } else { 2 },
            [[2, 4, 2, 4, 10, 5, 10][rank], 21, [12, 9][rank % 2]],
        )
    });
    assert_eq!(outcomes, Ok(expected.collect()));
}

#[test]
fn a_failure_in_one_group_reaches_all_and_names_the_world_rank() {
    let outcomes = on_threads(Threads::with_deadline(6, LONG).unwrap(), |world| {
        let group = world.split(world.rank() / 2)?;
        match world.rank() {
            3 => group.abort(&Error::Unsupported("bad batch".into())),
            // Its group's other rank waits for it, while it waits in the world for rank 3.
            4 => _ = exchange_on(&Device::cpu(), &world, 0, &[], &[(3, 1)])?,
            _ => loop {
                ring_step(&group)?;
            },
        }
        world.check()
    });
    assert_eq!(outcomes[3], Err(Error::Unsupported("bad batch".into())));
    [0, 1, 2, 4, 5]
        .iter()
        .for_each(|&rank| assert_says(&outcomes[rank], &["rank 3 failed", "bad batch"]));
}

#[test]
fn run_returns_the_cause_while_the_others_wait_in_a_split_group() {
    let outcome = Threads::run(4, |world| match (world.split(world.rank() / 2)?, world.rank()) {
        (_, 3) => anyhow::bail!("no such file"),
        (group, 2) => Ok(ring_step(&group)?),
        _ => Ok(ring_step(&world)?),
    });
    let message = outcome.unwrap_err().to_string();
    assert_eq!(message, "no such file");

    let outcome = Threads::run(4, |world| match (world.split(world.rank() / 2)?, world.rank()) {
        (group, 2) => ring_step(&group).map(|_| group),
        (group, _) => Ok(group),
    });
    assert_says(&outcome, &["rank 3 failed: it left"]);
}

#[test]
fn run_returns_the_cause_of_a_rank_that_was_first_seen_to_leave() {
    let outcome = Threads::run(2, |world| {
        let group = world.split(0)?;
        if world.rank() == 0 {
            return Ok(ring_step(&group)?);
        }
        drop(group);
        while world.check().is_ok() {
            std::thread::yield_now();
        }
        anyhow::bail!("no such file")
    });
    assert_eq!(outcome.unwrap_err().to_string(), "no such file");
}

#[test]
fn a_rank_that_does_not_split_is_noticed() {
    let outcome = Threads::run(2, |world| match world.rank() {
        0 => world.split(0).map(drop),
        _ => ring_step(&world).map(drop),
    });
    assert_says(&outcome, &["which call comes next"]);
}

#[cfg(feature = "emulator")]
#[test]
fn an_exchange_that_mixes_devices_is_refused() -> Result<()> {
    let devices = [Device::cpu(), Device::emulated(crate::Family::Sm90)?];
    let zeros = |device, count| crate::Tensor::zeros(device, crate::DType::F32, [count]);
    let (first, second) = (zeros(&devices[0], 1)?, zeros(&devices[1], 1)?);
    let sends = vec![Outgoing::new(1, &first)?, Outgoing::new(1, &second)?];
    let outcome = Threads::new(2)?[0].exchange(Exchange::new(0, sends, Vec::new()));
    assert_says(&outcome, &["the device and stream of the first"]);
    assert_says(&Outgoing::new(1, &zeros(&devices[0], 0)?), &["no elements"]);
    Ok(())
}

/// Counts the messages that its rank sends.
struct Counting(Threads, AtomicUsize);

impl Communicator for Counting {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn exchange(&self, exchange: Exchange<'_>) -> Result<()> {
        self.1.fetch_add(exchange.sends.len(), Relaxed);
        self.0.exchange(exchange)
    }
}

#[test]
fn a_sum_of_scalars_takes_few_messages_and_adds_in_rank_order() {
    let term = |rank: usize| (rank as f64).sin() * 10f64.powi(rank as i32 % 13);
    for (ranks, messages) in [(16, 15), (17, 16), (50, 18), (257, 31), (2048, 37)] {
        let outcomes = Threads::run(ranks, |threads| {
            let counting = Arc::new(Counting(threads, AtomicUsize::new(0)));
            let mut values = [term(counting.rank())];
            Group::new(Device::cpu(), counting.clone())?.sum_scalars(&mut values)?;
            Ok::<_, Error>((values[0], counting.1.load(Relaxed)))
        });
        assert_eq!(outcomes, Ok(vec![((0..ranks).map(term).sum(), messages); ranks]));
    }
}

#[test]
fn senseless_groups_are_refused() {
    assert_says(&Threads::new(0), &["ranks is 0"]);
    assert_says(&Threads::new(usize::MAX), &["past the limit"]);
    assert_says(&Threads::with_deadline(2, Duration::ZERO), &["deadline"]);
    let ranks = Threads::with_deadline(2, Duration::MAX).unwrap();
    assert_eq!(on_threads(&ranks, |rank| ring_step(rank)), [Ok(1), Ok(0)]);
}
