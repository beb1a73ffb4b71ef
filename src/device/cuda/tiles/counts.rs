//! Counts what the sm_90 lists of the benchmark workloads ask of an H100, for `docs/kernels.md`.

use std::collections::VecDeque;

use serde_json::Value;

use super::model::{self, Access, Outcome, Tick};
use super::order::{claims, order_keys, order_queries};
use super::segments::{Draft, key_bounds};
use super::shape::{Shape, Step};
use super::tests::{H100, planned, sm90_shape};
use super::turns;
use crate::device::cuda::gpu::size_for;
use crate::device::cuda::params::SM90_FORWARD_KEYS;
use crate::device::cuda::params::{Item, TILE_ROWS, Turn, Wave};
use crate::device::kernels::Problem;
use crate::plan::span::Span;
use crate::{Config, Documents};

/// Keys in a line of the modelled cache.
const LINE_KEYS: usize = 64;

#[derive(Clone, Copy)]
enum Array {
    Inputs,
    Outputs,
    Keys,
    KeyGradients,
    QuerySums,
    KeySums,
}

impl Array {
    fn access(self, index: usize, bytes: usize, reads: bool, writes: bool) -> Access {
        Access { array: self as usize, index, bytes: bytes as u64, reads, writes }
    }
    fn read(self, index: usize, bytes: usize) -> Access {
        self.access(index, bytes, true, false)
    }
    fn write(self, index: usize, bytes: usize) -> Access {
        self.access(index, bytes, false, true)
    }
}

fn problem_of(workload: &Value) -> Problem {
    let number = |name: &str| workload[name].as_u64().map(|number| number as usize);
    let mut lengths: Vec<usize> = serde_json::from_value(workload["seqlens"].clone()).unwrap();
    let mut parents = vec![if number("prefix").is_some() { 0 } else { -1 }; lengths.len()];
    if let Some(prefix) = number("prefix") {
        lengths.insert(0, prefix);
        parents.insert(0, -1);
    }
    let [heads, kv_heads, dim, v_dim] =
        ["heads", "kv_heads", "head_dim", "head_dim_v"].map(|name| number(name).unwrap());
    let mut config = Config::new(heads, kv_heads, dim).v_dim(v_dim);
    if workload["causal"] == true {
        config = config.causal();
    }
    if let Some(keys) = number("window_left") {
        config = config.window_left(keys);
    }
    if let Some(cap) = workload["softcap"].as_f64() {
        config = config.softcap(cap as f32);
    }
    planned(&Documents::from_lengths(&lengths).unwrap().with_parents(&parents).unwrap(), &config)
}

struct Counter<'a> {
    problem: &'a Problem,
    shape: Shape,
}

impl Counter<'_> {
    /// Of K and V, or of Q and dO.
    fn row_bytes(&self) -> usize {
        2 * (self.shape.dims[0] + self.shape.dims[1])
    }

    fn run(&self, claims: impl Iterator<Item = VecDeque<Tick>>) -> Outcome {
        model::run(claims, self.shape.multiprocessors, H100.l2_bytes as u64 / 2)
    }

    /// Scores computed over scores needed, with whole steps and with a narrowed first one.
    fn forward(&self) -> ([f64; 2], Outcome) {
        let (shape, block) = (&self.shape, &self.problem.blocks[0]);
        let tiles = shape.tiling.forward_tiles;
        let mut draft = Draft::of_queries(&block.visibility.by_query, shape, tiles, true);
        let waves = order_queries(&mut draft, shape, block.keys);
        let size = size_for(self.problem.qk_dim, self.problem.v_dim).unwrap();
        let width = crate::device::cuda::family::at_size(SM90_FORWARD_KEYS, size) as usize;

        let mut columns = [0, 0];
        for item in &draft.items {
            for (index, segment) in draft.segments[item.segments()].iter().enumerate() {
                let keys = (segment.end - segment.start) as usize;
                let left_over = (keys - 1) % width + 1;
                let narrow = [32, 64].into_iter().find(|&fits| index == 0 && left_over <= fits);
                columns[0] += keys.next_multiple_of(width);
                columns[1] += keys - left_over + narrow.unwrap_or(width);
            }
        }
        let rows = (tiles * TILE_ROWS) as usize;
        let scores = columns.map(|columns| self.over_needed(columns * rows));

        let outcome =
            self.run(claims(waves, shape.packs()).enumerate().map(|(claim, (item, pack))| {
                let bytes = shape.dims.map(|dim| 2 * rows * dim);
                let accesses = vec![
                    Array::Inputs.read(claim, bytes[0]),
                    Array::Outputs.write(claim, bytes[1]),
                ];
                let mut ticks = VecDeque::from([Tick { accesses, turn: None }]);
                let lines = block.keys.div_ceil(LINE_KEYS);
                let first_line = (pack / shape.packing.parts as u32) as usize * lines;
                for segment in &draft.segments[draft.items[item].segments()] {
                    for first in (segment.start as usize..segment.end as usize).step_by(width).rev()
                    {
                        let lines =
                            first / LINE_KEYS..(first + width).div_ceil(LINE_KEYS).min(lines);
                        let read = |line| {
                            Array::Keys.read(first_line + line, LINE_KEYS * self.row_bytes())
                        };
                        ticks.push_back(Tick { accesses: lines.map(read).collect(), turn: None });
                    }
                }
                ticks
            }));
        (scores, outcome)
    }

    /// `scores` is for one pack.
    fn over_needed(&self, scores: usize) -> f64 {
        let spans = &self.problem.blocks[0].visibility.by_query;
        let pairs: u64 = spans.iter().map(Span::pairs).sum();
        scores as f64 / (pairs * self.shape.packing.heads as u64) as f64
    }

    /// The fused pass: as listed, or in whole, uncut items and two heads at a time.
    fn fused_list(&self, step: Step, is_ordered: bool) -> (Draft, [Wave; 2]) {
        let block = &self.problem.blocks[0];
        let spans = &block.visibility.by_key;
        let bounds =
            key_bounds(if is_ordered { spans } else { &[] }, &self.shape, block.keys as u32);
        let mut draft = Draft::of_keys(spans, &self.shape, bounds, step);
        let items = draft.items.len() as u32;
        let mut waves = [Wave { items, band: 2 }, Wave { items: 0, band: 1 }];
        if is_ordered {
            (waves, _) = order_keys(&mut draft, &self.shape, step);
        }
        turns::assign(&mut draft, step);
        (draft, waves)
    }

    /// One tick to take up the keys, one for each step, and one more to pass on a piece's sums.
    fn fused_ticks(&self, draft: &Draft, step: Step, item: Item, head: u32) -> VecDeque<Tick> {
        let (shape, keys) = (&self.shape, (item.end_row - item.first_row) as usize);
        let own = item.first_row as usize * shape.kv_heads as usize + head as usize;
        let key_bytes = keys * self.row_bytes();
        let tick = |access| Tick { accesses: vec![access], turn: None };
        let mut ticks = VecDeque::from([tick(Array::Keys.read(own, key_bytes))]);

        let rows = (step.tiles * TILE_ROWS) as usize;
        let d_q_bytes = 2 * rows * shape.dims[0];
        for turn in &draft.turns[item.first_turn as usize..item.end_turn as usize] {
            let Turn { top, steps, after, ticket } = *turn;
            for index in (top + 1 - steps..=top).rev() {
                for part in 0..shape.packing.parts {
                    let pack = head as i32 * shape.packing.parts + part;
                    let tile = (index * shape.packs() as i32 + pack) as usize;
                    let mut accesses = vec![Array::Inputs.read(tile, rows * self.row_bytes())];
                    let (reads, writes) = (after != 0, ticket != 0);
                    let sums = Array::QuerySums.access(tile, 2 * d_q_bytes, reads, writes);
                    accesses.extend((reads || writes).then_some(sums));
                    accesses.extend((!writes).then(|| Array::Outputs.write(tile, d_q_bytes)));
                    ticks.push_back(Tick { accesses, turn: Some((tile, after, ticket)) });
                }
            }
        }

        let is_last = item.piece == item.pieces - 1;
        if item.pieces > 1 {
            ticks.push_back(tick(Array::KeySums.access(
                own,
                2 * key_bytes,
                item.piece > 0,
                !is_last,
            )));
        }
        let last = ticks.back_mut().unwrap();
        last.accesses.extend(is_last.then(|| Array::KeyGradients.write(own, key_bytes)));
        ticks
    }

    fn fused(&self, step: Step, is_ordered: bool) -> Outcome {
        let (draft, waves) = self.fused_list(step, is_ordered);
        let claims = claims(waves, self.shape.kv_heads);
        self.run(claims.map(|(item, head)| self.fused_ticks(&draft, step, draft.items[item], head)))
    }

    /// The share of query tiles that need no sums.
    fn single_pass_share(&self, step: Step) -> f64 {
        let (draft, _) = self.fused_list(step, true);
        let alone = draft.turns.iter().filter(|turn| turn.after == 0 && turn.ticket == 0);
        let steps: i32 = alone.map(|turn| turn.steps).sum();
        f64::from(steps) / f64::from(self.shape.queries.div_ceil(step.tokens))
    }
}

fn row_of(workload: &Value) -> String {
    let problem = problem_of(workload);
    let counter = Counter { problem: &problem, shape: sm90_shape(&problem, H100) };
    let gigabytes = |outcome: &Outcome| outcome.dram_bytes as f64 / 1e9;
    let even_share = |outcome: &Outcome| outcome.busy_ticks as f64 / H100.multiprocessors as f64;

    let ([whole, narrowed], forward) = counter.forward();
    let forward = format!(
        "{whole:.2} → {narrowed:.2} | {:.2} | {:.2}",
        forward.ticks as f64 / even_share(&forward),
        gigabytes(&forward)
    );
    let backward = match counter.shape.fused_tiles_for(&problem.blocks[0].visibility) {
        None => "split | | ".into(),
        Some(tiles) => {
            let step = counter.shape.step(tiles);
            let [uncut, listed] = [false, true].map(|is_ordered| counter.fused(step, is_ordered));
            let length = |outcome: &Outcome| outcome.ticks as f64 / even_share(&uncut);
            format!(
                "{:.0}% | {:.2} → {:.2} | {:.2} → {:.2}",
                100.0 * counter.single_pass_share(step),
                length(&uncut),
                length(&listed),
                gigabytes(&uncut),
                gigabytes(&listed)
            )
        }
    };
    format!("| {} | {forward} | {backward} |\n", workload["name"].as_str().unwrap())
}

#[test]
fn the_manual_has_these_counts() {
    let workloads = include_str!("../../../../benches/workloads.json");
    let workloads: Value = serde_json::from_str(workloads).unwrap();
    let table: String = workloads["kernel"].as_array().unwrap().iter().map(row_of).collect();
    println!("{table}");
    assert!(include_str!("../../../../docs/kernels.md").contains(&table));
}
