//! The balanced sharding: equal rows, even cost, few cuts.
//!
//! Tokens stand in a circle: documents from dearest to cheapest, each from its last token to its
//! first. One rank after another takes an arc of what is left. The arcs of the right length cost
//! the right amount on average, and sliding one by a token changes little, so a fitting arc exists.
//!
//! The search starts where the circle's ends meet. An arc there joins the top of the longest
//! document with whole short ones, which need no remote keys. For one document this is zigzag.

use std::cmp::Reverse;
use std::ops::Range;

use super::costs::Costs;
use crate::intervals::even_share;
use crate::rows::Rows;
use crate::{Config, Documents};

/// A rank may cost this many thousandths more than the mean, if that saves cutting a document.
const SLACK_PER_MILLE: u128 = 15;
/// How many document boundaries are tried, in each direction, for each end of an arc.
const ENDS_TRIED: usize = 8;

/// The tokens of each rank.
pub(super) fn assign(documents: &Documents, layers: &[&Config], ranks: usize) -> Vec<Rows> {
    let tokens = documents.tokens();
    let circle = Circle::new(documents, Costs::new(documents, layers));
    let total = circle.cost_before(tokens as u32);
    let ceiling = total * (1000 + SLACK_PER_MILLE) / (1000 * ranks as u128);
    let mut rest = Rest { circle: &circle, free: (0..tokens).into(), cost: total };
    let shares = (0..ranks).map(|rank| {
        let length = even_share(tokens, rank, ranks).len() as u32;
        let arc = rest.take(length, (ranks - rank) as u128, ceiling);
        Rows::union(arc.runs().iter().flat_map(|places| circle.tokens_at(places.clone())).collect())
    });
    shares.collect()
}

/// A document in the circle. A *place* is an index into the circle.
struct Stop {
    first_place: u32,
    tokens: Range<u32>,
    cost_before: u128,
    /// Whether the document before it in the circle is of another sample.
    opens_sample: bool,
}

struct Circle {
    costs: Costs,
    stops: Vec<Stop>,
}

impl Circle {
    fn new(documents: &Documents, costs: Costs) -> Self {
        let count = documents.count();
        let own_cost =
            Vec::from_iter((0..count).map(|document| costs.of(documents.queries(document))));
        // Documents that share a prefix stay side by side, and rank by their cost per token together.
        let (mut roots, mut samples) = (Vec::with_capacity(count), vec![(0, 0); count]);
        for (document, cost) in own_cost.iter().enumerate() {
            let root = documents.parent(document).map_or(document, |parent| roots[parent]);
            roots.push(root);
            samples[root].0 += cost;
            samples[root].1 += documents.queries(document).len() as u128;
        }
        let mut order =
            Vec::from_iter((0..count).filter(|&document| !documents.queries(document).is_empty()));
        order.sort_by_cached_key(|&document| {
            let (cost, tokens) = samples[roots[document]];
            Reverse((cost / tokens, roots[document], document))
        });
        let (mut place, mut cost_before, mut last_root) = (0, 0, None);
        let stops = Vec::from_iter(order.into_iter().map(|document| {
            let opens_sample = last_root.replace(roots[document]) != Some(roots[document]);
            let stop = Stop {
                first_place: place,
                tokens: documents.queries(document),
                cost_before,
                opens_sample,
            };
            place += stop.tokens.len() as u32;
            cost_before += own_cost[document];
            stop
        }));
        Self { costs, stops }
    }

    fn stop_at(&self, place: u32) -> usize {
        self.stops.partition_point(|stop| stop.first_place <= place).saturating_sub(1)
    }

    fn cost_before(&self, place: u32) -> u128 {
        self.stops.get(self.stop_at(place)).map_or(0, |stop| {
            let end = stop.tokens.end;
            stop.cost_before + self.costs.of(end - (place - stop.first_place)..end)
        })
    }

    fn tokens_at(&self, places: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let stops = self.stops[self.stop_at(places.start)..].iter();
        stops.take_while(move |stop| stop.first_place < places.end).map(move |stop| {
            let skipped = places.start.saturating_sub(stop.first_place);
            let taken = (places.end - stop.first_place).min(stop.tokens.len() as u32);
            stop.tokens.end - taken..stop.tokens.end - skipped
        })
    }

    /// Estimates the traffic that a cut just before `place` causes, by what the token next to it
    /// sees.
    fn price_of_cut(&self, place: u32) -> u128 {
        let stop = &self.stops[self.stop_at(place)];
        if stop.opens_sample && stop.first_place == place {
            return 0;
        }
        self.cost_before(place) - self.cost_before(place - 1)
    }
}

/// The places not yet taken. An *offset* is an index among these alone, and wraps around.
struct Rest<'a> {
    circle: &'a Circle,
    free: Rows,
    cost: u128,
}

impl Rest<'_> {
    /// Takes `length` places for the next of `ranks` ranks.
    fn take(&mut self, length: u32, ranks: u128, ceiling: u128) -> Rows {
        if length == 0 {
            return Rows::default();
        }
        let even = self.even_offset(length, self.cost / ranks);
        let allowed = self.cost.saturating_sub(ceiling * (ranks - 1))..=ceiling;
        let offset = self.cheapest_near(even, length, |cost| allowed.contains(&cost));
        let arc = Rows::union(self.arc(offset, length).collect());
        self.cost -= self.cost_of(offset, length);
        self.free = self.free.difference(&arc);
        arc
    }

    fn wrap(&self, offset: i64) -> u32 {
        offset.rem_euclid(self.free.len() as i64) as u32
    }

    fn arc(&self, offset: i64, length: u32) -> impl Iterator<Item = Range<u32>> {
        let start = self.wrap(offset);
        let wrapped = (start + length).saturating_sub(self.free.len() as u32);
        self.free.select(start..start + length).chain(self.free.select(0..wrapped))
    }

    fn cost_of(&self, offset: i64, length: u32) -> u128 {
        let cost =
            |run: Range<u32>| self.circle.cost_before(run.end) - self.circle.cost_before(run.start);
        self.arc(offset, length).map(cost).sum()
    }

    /// The first offset, from the cheap end on, at which an arc costs as near to `target` as can be.
    fn even_offset(&self, length: u32, target: u128) -> i64 {
        let step = i64::from(length);
        let is_cheap = |offset| self.cost_of(offset, length) < target;
        let cheap_at_first = is_cheap(-step);
        let mut starts = (0..self.free.len() as i64).step_by(length as usize);
        let Some(mut high) = starts.find(|&start| is_cheap(start) != cheap_at_first) else {
            return -step;
        };
        let mut low = high - step;
        while high - low > 1 {
            let middle = (low + high) / 2;
            *(if is_cheap(middle) == cheap_at_first { &mut low } else { &mut high }) = middle;
        }
        let miss = |offset| self.cost_of(offset, length).abs_diff(target);
        if miss(low) <= miss(high) { low } else { high }
    }

    fn place_at(&self, offset: i64) -> u32 {
        self.arc(offset, 1).next().map_or(0, |run| run.start)
    }

    fn price_of_cut(&self, offset: i64) -> u128 {
        let place = self.place_at(offset);
        let already_cut = self.place_at(offset - 1) + 1 != place;
        if already_cut { 0 } else { self.circle.price_of_cut(place) }
    }

    /// Slides the arc so that an end meets a document's, where that cuts less at an `allowed` cost.
    fn cheapest_near(&self, even: i64, length: u32, allowed: impl Fn(u128) -> bool) -> i64 {
        let stops = &self.circle.stops;
        let mut candidates = vec![even];
        for end in [0, i64::from(length)] {
            let here = self.circle.stop_at(self.place_at(even + end));
            let offset_at =
                |stop: &Stop| i64::from(self.free.count_below(stop.first_place).value) - end;
            let fits = |&offset: &i64| allowed(self.cost_of(offset, length));
            let (earlier, later) = stops.split_at(here + 1);
            candidates
                .extend(earlier.iter().rev().take(ENDS_TRIED).map(offset_at).take_while(fits));
            candidates.extend(
                later.iter().chain(&stops[..1]).take(ENDS_TRIED).map(offset_at).take_while(fits),
            );
        }
        let price = |&offset: &i64| {
            self.price_of_cut(offset) + self.price_of_cut(offset + i64::from(length))
        };
        candidates.into_iter().min_by_key(price).unwrap_or(even)
    }
}
