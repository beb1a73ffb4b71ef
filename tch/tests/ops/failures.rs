//! What goes wrong on one rank becomes an error on all.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ringattn::{Error, Exchange};

use super::ranks::Rank;
use super::*;

/// Runs `body` on two ranks. They return their errors as values, so that only the ops spread them.
fn outcomes<T: Send>(body: impl Fn(Threads) -> Result<T> + Sync) -> [Result<T>; 2] {
    let outcomes = Threads::run(2, |communicator| anyhow::Ok(body(communicator)));
    outcomes.unwrap().try_into().ok().unwrap()
}

#[track_caller]
fn assert_blames_rank_0<T>(outcome: Result<T>, expected: &str) {
    let error = outcome.err().expect("it succeeded").downcast();
    assert!(
        matches!(&error, Ok(Error::RankFailed { rank: 0, reason }) if reason.contains(expected)),
        "{error:?}"
    );
}

#[test]
fn a_bad_tensor_stops_all_ranks() {
    let [culprit, other] = outcomes(|communicator| {
        let rank = Rank::new(communicator)?;
        let x = rank.x.to_kind([Kind::Double, Kind::Float][rank.index()]);
        Ok(Tape::new(&rank.attention).attend(&rank.plan, Inputs::new(&x, &x, &x))?)
    });
    assert_refused(culprit, "q has type Double");
    assert_blames_rank_0(other, "q has type Double");
}

#[test]
fn a_backward_pass_that_libtorch_refuses_stops_all_ranks() {
    type Misuse = fn(&Tensor, &Tensor) -> Result<(), tch::TchError>;
    let misuses: [(Misuse, &str); 2] = [
        (|x, loss| x.detach().f_zero_().and_then(|_| loss.f_backward()), "modified by an inplace"),
        (
            |x, loss| Tensor::f_run_backward(&[loss], &[x], true, true).map(drop),
            "second derivative",
        ),
    ];
    for (misuse, expected) in misuses {
        let [culprit, other] = outcomes(|communicator| {
            let rank = Rank::new(communicator)?;
            let (tape, x) = (Tape::new(&rank.attention), rank.x.detach().set_requires_grad(true));
            let loss = tape.attend(&rank.plan, Inputs::new(&x, &x, &x))?.out.sum(None);
            if rank.index() == 0 { Ok(misuse(&x, &loss)?) } else { Ok(tape.backward(&loss)?) }
        });
        assert_refused(culprit, expected);
        assert_blames_rank_0(other, expected);
    }
}

#[test]
fn a_failure_outside_the_ops_stops_all_ranks() {
    let [culprit, other] = outcomes(|communicator| {
        let rank = Rank::new(communicator)?;
        let tape = Tape::new(&rank.attention);
        let out = rank.two_layers(&tape)?;
        let loss = if rank.index() == 0 { out } else { out.sum(None) };
        Ok(tape.backward(&loss)?)
    });
    assert_refused(culprit, "only for scalar outputs");
    assert_blames_rank_0(other, "only for scalar outputs");
}

#[test]
fn a_second_backward_pass_finds_the_tensors_freed() -> Result<()> {
    let rank = Rank::new(Solo)?;
    let loss = rank.two_layers(&Tape::new(&rank.attention))?.sum(None);
    loss.backward();
    assert_refused(loss.f_backward(), "a second time");
    Ok(())
}

struct Fragile {
    inner: Threads,
    panics: AtomicBool,
}

impl Communicator for Fragile {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn exchange(&self, exchange: Exchange<'_>) -> ringattn::Result<()> {
        assert!(!self.panics.load(Relaxed), "the test asked for this panic");
        self.inner.exchange(exchange)
    }

    fn check(&self) -> ringattn::Result<()> {
        self.inner.check()
    }

    fn abort(&self, cause: &Error) {
        self.inner.abort(cause);
    }
}

#[test]
fn a_panic_in_the_backward_pass_does_not_unwind_through_libtorch() {
    let [culprit, other] = outcomes(|inner| {
        let communicator = Arc::new(Fragile { inner, panics: false.into() });
        let rank = Rank::new(communicator.clone())?;
        let tape = Tape::new(&rank.attention);
        let loss = rank.two_layers(&tape)?.sum(None);
        communicator.panics.store(rank.index() == 0, Relaxed);
        Ok(tape.backward(&loss)?)
    });
    assert_refused(culprit, "panicked");
    assert_blames_rank_0(other, "panicked");
}
