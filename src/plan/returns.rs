//! How the gradients that come back from other teams join a team's own dK and dV.
//!
//! The first to come back for a key is added to the team's own, and the last writes the result. In
//! between the sum stays in f32, so that its error does not grow with the ring. A key that goes to
//! one team needs no such sum, and one that stays home is not touched.

use crate::rows::Rows;

/// Some rows of dK and dV: as the team holds them, or in the f32 sums.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Place<R> {
    Result(R),
    Sums(R),
}

/// `to = so_far + ` some rows of a message.
#[derive(Debug)]
pub(crate) struct Addition<R> {
    pub rows: R,
    pub so_far: Place<R>,
    pub to: Place<R>,
}

/// Follows the messages in the order of their return. Rows are those of the team's keys.
pub(super) struct Returns {
    /// The rows of several messages. The sums hold these, in order.
    summed: Rows,
    returned: Rows,
    /// For each message still to come, from the last to the next: its rows that come again.
    repeated: Vec<Rows>,
}

impl Returns {
    pub fn new(messages: impl DoubleEndedIterator<Item = Rows>) -> Self {
        let (mut summed, mut later) = (Rows::default(), Rows::default());
        let repeated = Vec::from_iter(messages.rev().map(|rows| {
            let repeated = rows.intersection(&later);
            (summed, later) = (summed.with(&repeated), later.with(&rows));
            repeated
        }));
        Self { summed, returned: Rows::default(), repeated }
    }

    /// The additions of the next message, which has these `rows`.
    pub fn next<R>(&mut self, rows: &Rows, keep: &mut impl FnMut(&Rows) -> R) -> Vec<Addition<R>> {
        let repeated = self.repeated.pop().unwrap_or_default();
        let split =
            |rows: &Rows, by: &Rows| [(rows.difference(by), false), (rows.intersection(by), true)];
        let mut additions = Vec::new();
        for (part, has_sums) in split(rows, &self.returned) {
            for (part, keeps_sums) in split(&part, &repeated) {
                if part.is_empty() {
                    continue;
                }
                let [so_far, to] = [has_sums, keeps_sums].map(|in_sums| match in_sums {
                    true => Place::Sums(keep(&self.summed.locate(&part))),
                    false => Place::Result(keep(&part)),
                });
                additions.push(Addition { rows: keep(&rows.locate(&part)), so_far, to });
            }
        }
        self.returned = self.returned.with(rows);
        additions
    }
}
