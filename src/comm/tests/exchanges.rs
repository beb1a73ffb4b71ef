//! The communicators on their own.

use std::sync::Barrier;

use super::*;

#[test]
fn messages_arrive_first_in_first_out() {
    let data = |round: u8, from: usize, to: usize, nth: u8| [round, from as u8, to as u8, nth];
    for transport in Transport::ALL {
        let outcomes = transport.run(4, LONG, |communicator| {
            let rank = communicator.rank();
            let peers = (0..4).filter(|&peer| peer != rank);
            let messages = Vec::from_iter(peers.flat_map(|peer| [(peer, 0), (peer, 1)]));
            for round in 0..20 {
                let sent = Vec::from_iter(messages.iter().map(|&(to, n)| data(round, rank, to, n)));
                let sends = messages.iter().zip(&sent).map(|(&(to, _), data)| (to, &data[..]));
                let receives = Vec::from_iter(messages.iter().map(|&(from, _)| (from, 4)));
                let (device, sends) = (Device::cpu(), Vec::from_iter(sends));
                let arrived =
                    exchange_on(&device, &*communicator, round.into(), &sends, &receives)?;
                let expected = messages.iter().map(|&(from, n)| data(round, from, rank, n));
                assert_eq!(arrived, Vec::from_iter(expected));
            }
            Ok(())
        });
        assert_eq!(outcomes, vec![Ok(()); 4], "{transport:?}");
    }
}

#[test]
fn a_rank_that_has_finished_harms_nobody() {
    for (transport, leaver) in Transport::ALL.into_iter().flat_map(|t| [(t, 0), (t, 2)]) {
        let gone = Barrier::new(3);
        let outcomes = transport.run(3, LONG, |communicator| {
            let (rank, stepped) = (communicator.rank(), ring_step(&*communicator));
            let communicator = (rank != leaver).then_some(communicator);
            gone.wait();
            let Some(communicator) = communicator else { return stepped.map(drop) };
            std::thread::sleep(Duration::from_millis(50));
            let peer = 3 - leaver - rank;
            exchange_on(&Device::cpu(), &*communicator, 2, &[(peer, &[7])], &[(peer, 1)]).map(drop)
        });
        assert_eq!(outcomes, vec![Ok(()); 3], "{transport:?}");
    }
}

/// One rank of four does `misdeed`. All the others must name it, and say `words`.
fn assert_named_to_all(misdeed: fn(Rank), words: &str) {
    for (transport, culprit) in Transport::TALKING.into_iter().flat_map(|t| [(t, 0), (t, 2)]) {
        let outcomes = transport.run(4, LONG, |communicator| {
            if communicator.rank() != culprit {
                return step_until_failure(&*communicator);
            }
            ring_step(&*communicator)?;
            misdeed(communicator);
            Ok(())
        });
        for rank in (0..4).filter(|&rank| rank != culprit) {
            assert_says(&outcomes[rank], &[&format!("rank {culprit} failed"), words]);
        }
    }
}

#[test]
fn an_abort_is_told_to_all() {
    assert_named_to_all(|rank| rank.abort(&Error::OutOfMemory { bytes: 9 }), "allocate 9 bytes");
}

#[test]
fn a_panic_is_told_to_all() {
    assert_named_to_all(|_rank| panic!("on purpose"), "it panicked");
}

#[test]
fn leaving_while_awaited_is_told_to_all() {
    let outcomes = |transport: Transport, leaver| {
        transport.run(3, LONG, move |communicator| match communicator.rank() {
            rank if rank == leaver => Ok(()),
            _ => step_until_failure(&*communicator),
        })
    };
    for (transport, leaver) in Transport::TALKING.into_iter().flat_map(|t| [(t, 0), (t, 2)]) {
        let outcomes = outcomes(transport, leaver);
        for rank in (0..3).filter(|&rank| rank != leaver) {
            assert_says(&outcomes[rank], &[&format!("rank {leaver} failed: it left")]);
        }
    }
}

#[test]
fn the_deadline_names_the_late_rank() {
    let late_rank_2 = |transport: Transport| {
        let given_up = Barrier::new(3);
        let outcomes = transport.run(3, SHORT, |communicator| {
            let outcome = (communicator.rank() != 2).then(|| step_until_failure(&*communicator));
            given_up.wait();
            outcome.unwrap_or_else(|| step_until_failure(&*communicator))
        });
        for outcome in &outcomes[..2] {
            assert_says(outcome, &["gave up after 2s waiting for rank"]);
            assert!(outcome.clone().unwrap_err().to_string().ends_with('2'), "{outcome:?}");
        }
        outcomes[2].clone().expect_err("the late rank must fail too");
        Ok(())
    };
    assert_eq!(on_threads(Transport::ALL, late_rank_2), vec![Ok(()); 3]);
}

#[test]
fn a_peer_outside_the_group_is_refused() {
    for (transport, peer) in Transport::ALL.into_iter().flat_map(|t| [(t, 0), (t, 1)]) {
        let outcomes = transport.run(1, LONG, |communicator| {
            exchange_on(&Device::cpu(), &*communicator, 0, &[(peer, &[1])], &[])
        });
        assert_says(&outcomes[0], &[&format!("peer is {peer}")]);
    }
}
