//! Holds the lists to their spans, reading the tables as the kernels do.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytemuck::Pod;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{List, Lists, Shape, Tiling, run_at};
use crate::device::cuda::driver::Properties;
use crate::device::cuda::params::{self, EDGE_MOVES, Instance, KeyItem, QueryItem, Segment, Visit};
use crate::device::kernels::{KeyBlock, Problem};
use crate::intervals::overlap;
use crate::plan::span::{Edge, Span, Visibility};
use crate::{Config, Documents, Family, MaskRange, RangeKind, Schedule, limits};

const H100: Properties = Properties {
    compute_capability: (9, 0),
    multiprocessors: 132,
    shared_memory: 227 << 10,
    l2_bytes: 50 << 20,
};

fn problem_of(
    samples: Vec<Range<u32>>,
    blocks: Vec<KeyBlock>,
    [kv_heads, group]: [usize; 2],
) -> Problem {
    let queries = samples.last().map_or(1, |run| run.end as usize);
    let (qk_dim, v_dim, scale, softcap, tokens) = (128, 128, 1.0, None, Vec::new());
    Problem {
        queries,
        samples,
        computes_delta: true,
        tokens,
        blocks,
        kv_heads,
        group,
        qk_dim,
        v_dim,
        scale,
        softcap,
        window: usize::MAX,
        model_group: group,
    }
}

/// The lists that one rank's device makes.
fn planned(
    family: Family,
    gpu: Properties,
    batch: impl Into<crate::Batch>,
    config: &Config,
) -> (Shape, Lists) {
    let schedule = Schedule::new(batch, config).unwrap();
    let (own, work) = schedule.of_rank(0, |_| ()).unwrap().remove(0);
    let heads = [own.extents.chunk.kv, own.heads.group()];
    let problem = Problem {
        qk_dim: config.qk_dim,
        v_dim: config.v_dim,
        window: config.mask.window(),
        ..problem_of(work.samples, work.blocks, heads)
    };
    lists_of(family, gpu, &problem)
}

fn lists_of(family: Family, gpu: Properties, problem: &Problem) -> (Shape, Lists) {
    let rows = family.rows_for(problem).unwrap();
    let shape = Shape::new(problem, rows[0].dims, Tiling::of(&rows), gpu);
    (shape, Lists::new(problem, &shape).unwrap())
}

const ROWS: u32 = 420;
const COLUMNS: u32 = 900;

/// Ascending runs, some with padding between them.
fn runs(end: u32) -> impl Strategy<Value = Vec<Range<u32>>> {
    prop::collection::btree_map(1..end, prop_oneof![Just(0), 0..9u32], 0..4).prop_map(move |cuts| {
        let starts = [0].into_iter().chain(cuts.iter().map(|(cut, padding)| cut + padding));
        let runs = starts.zip(cuts.keys().copied().chain([end])).map(|(start, end)| start..end);
        runs.filter(|run| !run.is_empty()).collect()
    })
}

/// Rows and columns stand for queries or for keys, as the test needs.
#[derive(Clone, Debug)]
struct Case {
    row_runs: Vec<Range<u32>>,
    column_runs: Vec<Range<u32>>,
    spans: Vec<Span>,
}

/// Spans within runs, with more gaps and overlaps than a mask would make.
fn case() -> impl Strategy<Value = Case> {
    let extent = |most| prop_oneof![1..20u32, 1..most];
    let span = (0..ROWS, extent(ROWS), 0..COLUMNS, extent(COLUMNS), any::<[bool; 2]>());
    // These often lie side by side.
    let strip = (0..ROWS, 1..ROWS, 0..12u32)
        .prop_map(|(first, rows, column)| (first, rows, 10 * column, 10, [false; 2]));
    let span = prop_oneof![2 => span, 1 => strip];
    let count = prop_oneof![0..8usize, 0..60usize];
    let candidates = count.prop_flat_map(move |count| prop::collection::vec(span.clone(), count));
    (runs(ROWS), runs(COLUMNS), candidates).prop_map(|(row_runs, column_runs, candidates)| {
        let mut spans: Vec<Span> = Vec::new();
        for (first, rows, column, width, moves) in candidates {
            let end_of = |runs: &[Range<u32>], at| {
                runs.iter().find(|run| run.contains(&at)).map(|run| run.end)
            };
            let Some((row_end, column_end)) =
                end_of(&row_runs, first).zip(end_of(&column_runs, column))
            else {
                continue;
            };
            let span = Span {
                rows: first..row_end.min(first + rows),
                start: Edge { column, moves: moves[0] },
                end: Edge { column: column_end.min(column + width), moves: moves[1] },
            };
            let last = span.interval(span.rows.end - 1);
            let collides = |other: &Span| {
                let mut shared = span.rows.clone().filter(|row| other.rows.contains(row));
                shared.any(|row| !overlap(&span.interval(row), &other.interval(row)).is_empty())
            };
            if !last.is_empty() && last.end <= column_end && !spans.iter().any(collides) {
                spans.push(span);
            }
        }
        spans.sort_by_key(|span| span.rows.start);
        Case { row_runs, column_runs, spans }
    })
}

/// KV heads and group, a tiling, and a GPU.
fn machine() -> impl Strategy<Value = ([usize; 2], Tiling, Properties)> {
    let group = prop::sample::select(vec![1, 2, 3, 4, 7, 8, 17, 24, 65, 128]);
    let [keys, step] = [vec![64, 128], vec![32, 80, 128]].map(prop::sample::select);
    (1..6usize, group, 1..4i32, keys, step, 1..140usize, 10..26u32).prop_map(
        |(kv_heads, group, tiles, keys, step, multiprocessors, l2_bits)| {
            let forward = Instance { tiles, keys: step as i32, ..Instance::default() };
            let tiling = Tiling {
                forward,
                backward_queries: None,
                has_fused: true,
                keys,
                sums_deltas: true,
            };
            (
                [kv_heads, group],
                tiling,
                Properties { multiprocessors, l2_bytes: 1 << l2_bits, ..H100 },
            )
        },
    )
}

fn lists_for(
    samples: &[Range<u32>],
    documents: &[Range<u32>],
    visibility: Visibility,
    (heads, tiling, gpu): ([usize; 2], Tiling, Properties),
) -> (Shape, Lists) {
    let block = KeyBlock {
        keys: COLUMNS as usize,
        documents: documents.into(),
        visibility,
        ..KeyBlock::default()
    };
    let problem = problem_of(samples.into(), vec![block], heads);
    let shape = Shape::new(&problem, [128, 128], tiling, gpu);
    (shape, Lists::new(&problem, &shape).unwrap())
}

fn key_lists(case: &Case, machine: ([usize; 2], Tiling, Properties)) -> (Shape, Lists) {
    let visibility = Visibility { by_query: Vec::new(), by_key: case.spans.clone() };
    lists_for(&case.column_runs, &case.row_runs, visibility, machine)
}

fn unsigned(range: Range<i32>) -> Range<u32> {
    range.start as u32..range.end as u32
}

impl Lists {
    fn read<T: Pod>(&self, table: u64, entries: Range<i32>) -> Vec<T> {
        let bytes = self.tables.bytes()[table as usize..].chunks(size_of::<T>());
        bytes
            .skip(entries.start as usize)
            .take(entries.len())
            .map(bytemuck::pod_read_unaligned)
            .collect()
    }

    /// Each item of keys, with its visits.
    fn key_items(&self) -> Vec<(KeyItem, Vec<Visit>)> {
        let list = &self.blocks[0].keys;
        let items = self.read::<KeyItem>(list.items, 0..list.len() as i32).into_iter();
        items
            .map(|item| (item, self.read(list.segments, item.first_segment..item.end_segment)))
            .collect()
    }

    /// The interval that a kernel finds for each of `rows`, among the segment's columns.
    fn intervals(&self, list: &List, segment: &Segment, rows: Range<u32>) -> Vec<Range<u32>> {
        let spans: Vec<params::Span> = self.read(list.spans, segment.first_span..segment.end_span);
        assert!(spans.is_sorted_by(|left, right| left.end_row <= right.first_row));
        let (columns, unmasked) = (
            unsigned(segment.start..segment.end),
            unsigned(segment.unmasked_start..segment.unmasked_end),
        );
        let interval = |row: u32| {
            let span =
                spans.iter().find(|span| unsigned(span.first_row..span.end_row).contains(&row));
            let seen = span.map_or(0..0, |span| {
                let later = row - span.first_row as u32;
                let edge = |edge: u32| {
                    (edge & !EDGE_MOVES) + if edge & EDGE_MOVES == 0 { 0 } else { later }
                };
                edge(span.start)..edge(span.end)
            });
            assert_eq!(overlap(&unmasked, &seen).len(), unmasked.len());
            overlap(&seen, &columns)
        };
        rows.map(interval).collect()
    }
}

/// The run that holds all of `part`.
fn run_around(runs: &[Range<u32>], part: Range<i32>) -> Range<u32> {
    let (run, part) = (runs[run_at(runs, part.start as u32)].clone(), unsigned(part));
    assert!(
        !part.is_empty() && run.start <= part.start && part.end <= run.end,
        "{part:?} leaves {run:?}"
    );
    run
}

fn check_pairs(spans: &[Span], walked: Vec<(u32, Range<u32>)>) {
    let mut unmet = vec![vec![0; COLUMNS as usize]; ROWS as usize];
    let given =
        spans.iter().flat_map(|span| span.rows.clone().map(|row| (row, span.interval(row), 1)));
    for (row, columns, times) in given.chain(walked.into_iter().map(|(row, seen)| (row, seen, -1)))
    {
        columns.for_each(|column| unmet[row as usize][column as usize] += times);
    }
    assert!(unmet.iter().flatten().all(|&times| times == 0));
}

/// The first token of each of a visit's tiles, with its unit.
fn tiles(visit: &Visit, shape: &Shape) -> impl Iterator<Item = (i32, i32)> {
    let firsts = (visit.segment.start..visit.segment.end).step_by(shape.packing.tokens as usize);
    firsts.zip((visit.sums.unit..).step_by(4))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(90),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn items_of_queries_cover_each_pair_once(case in case(), machine in machine()) {
        let visibility = Visibility { by_query: case.spans.clone(), by_key: Vec::new() };
        let (shape, lists) = lists_for(&case.row_runs, &case.column_runs, visibility, machine);
        let (list, sizes) = (&lists.blocks[0].forward, shape.tiling.forward);
        let (mut listed, mut walked) = (Vec::new(), Vec::new());
        for item in lists.read::<QueryItem>(list.items, 0..list.len() as i32) {
            let rows = unsigned(item.first_row..item.end_row);
            let sample = run_around(&case.row_runs, item.first_row..item.end_row);
            prop_assert!(rows.len() as i32 <= sizes.tiles * shape.packing.tokens);
            prop_assert_eq!((rows.start - sample.start) % shape.packing.tokens as u32, 0);
            let first = walked.len();
            for segment in lists.read::<Segment>(list.segments, item.first_segment..item.end_segment) {
                let document = run_around(&case.column_runs, segment.start..segment.end);
                prop_assert_eq!((segment.start - document.start as i32) % sizes.keys, 0);
                walked.extend(rows.clone().zip(lists.intervals(list, &segment, rows.clone())));
            }
            // Each row meets its keys in one order, whichever rows are beside it.
            for row in rows.clone() {
                let own = walked[first..].iter().filter(|(at, seen)| *at == row && !seen.is_empty());
                prop_assert!(own.rev().is_sorted_by_key(|(_, seen)| seen.start));
            }
            listed.extend(rows);
        }
        check_pairs(&case.spans, walked);
        listed.sort_unstable();
        prop_assert!(listed.into_iter().eq(case.row_runs.iter().cloned().flatten()));
    }

    #[test]
    fn pieces_of_queries_cover_each_pair_once_and_merge_in_order(case in case(), machine in machine()) {
        let (heads, mut tiling, gpu) = machine;
        tiling.forward = Instance { keys: 16, key_slots: 1, ..tiling.forward };
        let visibility = Visibility { by_query: case.spans.clone(), by_key: Vec::new() };
        let later = KeyBlock { keys: COLUMNS as usize, documents: case.column_runs, visibility, ..KeyBlock::default() };
        let problem = problem_of(case.row_runs, vec![KeyBlock::default(), later], heads);
        let lists = Lists::new(&problem, &Shape::new(&problem, [128, 128], tiling, gpu)).unwrap();
        let (list, mut tickets, mut walked) = (&lists.blocks[1].forward, BTreeMap::new(), Vec::new());
        for item in lists.read::<QueryItem>(list.items, 0..list.len() as i32) {
            let rows = unsigned(item.first_row..item.end_row);
            prop_assert_eq!(tickets.insert(rows.start, item.ticket), (item.after != 0).then_some(item.after));
            prop_assert_eq!(item.sums.last_key_block > 1, item.ticket != 0);
            prop_assert_eq!(item.sums.last_whole_block > 1, item.ticket != 0);
            prop_assert!(item.first_segment < item.end_segment);
            for segment in lists.read::<Segment>(list.segments, item.first_segment..item.end_segment) {
                walked.extend(rows.clone().zip(lists.intervals(list, &segment, rows.clone())));
            }
        }
        prop_assert!(tickets.values().all(|&ticket| ticket == 0));
        check_pairs(&case.spans, walked);
    }

    #[test]
    fn items_of_keys_cover_each_pair_once(case in case(), machine in machine()) {
        let (shape, lists) = key_lists(&case, machine);
        let mut walked = Vec::new();
        for (item, visits) in lists.key_items() {
            run_around(&case.row_runs, item.first_row..item.end_row);
            prop_assert_eq!(visits.iter().flat_map(|visit| tiles(visit, &shape)).count() as i32, item.tiles);
            prop_assert!(item.tiles > 0);
            for Visit { segment, .. } in visits {
                let sample = run_around(&case.column_runs, segment.start..segment.end);
                let is_edge = |token: i32| (token - sample.start as i32) % shape.packing.tokens == 0;
                prop_assert!(is_edge(segment.start) && (is_edge(segment.end) || segment.end as u32 == sample.end));

                // A kernel takes more keys than a short item has, and must find them blind there.
                let rows = item.first_row as u32..item.first_row as u32 + shape.tiling.keys;
                let seen = lists.intervals(&lists.blocks[0].keys, &segment, rows.clone());
                prop_assert!(seen[(item.end_row - item.first_row) as usize..].iter().all(Range::is_empty));
                for query in unsigned(segment.start..segment.end) {
                    let stretches = seen.chunk_by(|left, right| left.contains(&query) == right.contains(&query));
                    prop_assert!(stretches.filter(|keys| keys[0].contains(&query)).count() <= 1);
                }
                walked.extend(rows.zip(seen));
            }
        }
        check_pairs(&case.spans, walked);
    }

    #[test]
    fn every_key_is_written_once(case in case(), machine in machine()) {
        let (_, lists) = key_lists(&case, machine);
        let mut pieces_at: BTreeMap<i32, Vec<KeyItem>> = BTreeMap::new();
        lists.key_items().into_iter().for_each(|(item, _)| pieces_at.entry(item.first_row).or_default().push(item));

        // An item's pieces are claimed in order, and have a sum to themselves.
        let (mut sums, mut written) = (BTreeSet::new(), Vec::new());
        for pieces in pieces_at.values() {
            for (index, item) in pieces.iter().enumerate() {
                let expected = (index as i32, pieces.len() as i32, pieces[0].sum);
                prop_assert_eq!((item.piece, item.pieces, item.sum), expected);
            }
            let sum = pieces[0].sum as usize;
            prop_assert!(pieces.len() == 1 || (sum < lists.cut_items && sums.insert(sum)));
            written.extend(unsigned(pieces[0].first_row..pieces[0].end_row));
        }
        written.extend(rows_of(&lists, lists.blocks[0].unseen_keys));
        written.sort_unstable();
        prop_assert!(written.into_iter().eq(case.row_runs.iter().cloned().flatten()));
    }

    #[test]
    fn tickets_follow_the_order_of_claims(case in case(), machine in machine()) {
        let (shape, lists) = key_lists(&case, machine);
        // By first token: the tile's unit, its end, and the tickets left there so far.
        let mut left: BTreeMap<i32, (i32, i32, Vec<i32>)> = BTreeMap::new();
        for visit in lists.key_items().iter().flat_map(|(_, visits)| visits) {
            for (first, unit) in tiles(visit, &shape) {
                let end = visit.segment.end.min(first + shape.packing.tokens);
                let (known_unit, _, tickets) = left.entry(first).or_insert((unit, end, Vec::new()));
                prop_assert_eq!((visit.after, unit), (tickets.last().copied().unwrap_or(0), *known_unit));
                prop_assert!(!tickets.contains(&0) && !tickets.contains(&visit.ticket));
                tickets.push(visit.ticket);
            }
        }

        // Shared tiles have sums to themselves, and only the others sum their own delta.
        let (mut next_unit, mut met) = (0, 0);
        let mut from_out = BTreeSet::from_iter(case.column_runs.iter().cloned().flatten());
        let queries = from_out.len();
        for (first, (unit, end, tickets)) in left {
            prop_assert_eq!(tickets.last(), Some(&0));
            met += (end - first) as usize;
            if tickets.len() == 1 {
                from_out.retain(|query| !unsigned(first..end).contains(query));
            } else {
                prop_assert!(unit >= next_unit);
                next_unit = unit + ((end - first) * shape.packing.heads + 15) / 16;
            }
        }
        prop_assert!(next_unit as u32 <= lists.units);
        prop_assert!(from_out.into_iter().eq(rows_of(&lists, lists.deltas_from_out)));
        prop_assert_eq!(lists.has_blind_tiles, met < queries);
    }
}

fn rows_of(lists: &Lists, list: super::RowList) -> Vec<u32> {
    let runs: Vec<params::Run> = lists.read(list.offset, 0..list.runs as i32);
    let row = |selected: u32| {
        let run = runs[runs.partition_point(|run| run.first_selected <= selected) - 1];
        run.first_row + selected - run.first_selected
    };
    (0..list.rows as u32).map(row).collect()
}

/// The shapes of `tests/suite/kernels.rs` take the paths that it names, on large and small GPUs.
#[test]
fn the_suite_reaches_each_path() {
    for (multiprocessors, dim) in [(132, 64), (132, 128), (4, 64), (4, 128)] {
        for family in [Family::Sm90, Family::Sm80] {
            let lists = |documents: Documents, config: Config| {
                planned(family, Properties { multiprocessors, ..H100 }, &documents, &config).1
            };
            let lengths = |lengths: &[usize]| Documents::from_lengths(lengths).unwrap();
            let causal = |group| Config::new(group, 1, dim).causal();
            let is_fused = |lists: &Lists| lists.blocks[0].backward_queries.is_none();

            let mixed = lists(lengths(&[150, 5, 30, 270]), causal(2));
            assert!(is_fused(&mixed) && !mixed.has_blind_tiles && mixed.cut_items == 0);
            assert_eq!(mixed.deltas_from_out.rows < 455, family == Family::Sm90);
            assert!(lists(lengths(&[450]), causal(8)).cut_items > 0);
            let few_queries = lists(lengths(&[70]).with_keys(&[0, 900], 900).unwrap(), causal(1));
            assert_eq!(is_fused(&few_queries), family == Family::Sm90);
            assert!(
                lists(lengths(&[400]).with_keys(&[0, 140], 140).unwrap(), causal(2))
                    .has_blind_tiles
            );
            let unseen =
                lists(lengths(&[40]).with_keys(&[0, 400], 400).unwrap(), causal(2).window_left(20));
            assert!(unseen.blocks[0].unseen_keys.rows > 0);

            let documents = lengths(&[120]).with_keys(&[0, 7200], 7200).unwrap();
            let config = causal(2).strategy(crate::Strategy::Ring);
            let sharding = crate::Sharding::balanced(&documents, &[&config], 3).unwrap();
            let gpu = Properties { multiprocessors, ..H100 };
            let ring = planned(family, gpu, &sharding, &config).1;
            let pieces = ring.blocks[1].forward.len() / ring.blocks[0].forward.len();
            assert_eq!(pieces >= 3, family == Family::Sm90);
        }
    }
}

#[test]
fn a_narrow_window_has_short_steps_if_its_items_are_short_too() {
    let step = |group, window| {
        let config = Config::new(group, 1, 64).causal().window_left(window);
        planned(Family::Sm90, H100, &Documents::from_lengths(&[9]).unwrap(), &config)
            .0
            .tiling
            .forward
            .keys
    };
    assert_eq!([step(4, 99), step(1, 99), step(4, 500)], [64, 128, 128]);
}

#[test]
fn short_documents_need_no_sums_and_no_delta_from_out() {
    let documents = Documents::from_lengths(&[128, 1, 77, 64].repeat(50)).unwrap();
    let (_, lists) = planned(Family::Sm90, H100, &documents, &Config::new(32, 8, 128).causal());
    assert_eq!((lists.units, lists.cut_items, lists.deltas_from_out.rows), (0, 0, 0));
}

#[test]
fn tables_grow_with_the_tokens_of_one_document() {
    let bytes_for_each_token = |tokens: usize| {
        let documents = Documents::from_lengths(&[tokens]).unwrap();
        let (_, lists) = planned(Family::Sm90, H100, &documents, &Config::new(32, 8, 128).causal());
        lists.tables.bytes().len() as f64 / tokens as f64
    };
    assert!(bytes_for_each_token(1 << 20) < 1.1 * bytes_for_each_token(1 << 17));
}

#[test]
fn a_wide_window_over_a_shared_prompt_costs_about_as_much_as_none() {
    let (prompt, completions) = (1 << 17, 1 << 13);
    let lengths = (0..completions).map(|index| 1 + index * 7 % 31);
    let lengths = Vec::from_iter(std::iter::once(prompt).chain(lengths));
    let parents = [vec![-1], vec![0; completions]].concat();
    let documents = Documents::from_lengths(&lengths).unwrap().with_parents(&parents).unwrap();
    let causal = Config::new(4, 2, 128).causal();
    let [window, none] = [causal.clone().window_left(prompt / 2), causal]
        .map(|config| planned(Family::Sm90, H100, &documents, &config).1.tables.bytes().len());
    // Listing each completion for each item of the window would take 200 MB.
    assert!(window < 2 * none, "{window} and {none} bytes");
}

/// The steps of the forward and of the backward kernel, for one KV head.
fn steps(documents: &Documents, config: &Config) -> [usize; 2] {
    let (shape, lists) = planned(Family::Sm90, H100, documents, config);
    let list = &lists.blocks[0].forward;
    let items = lists.read::<QueryItem>(list.items, 0..list.len() as i32);
    let end = items.iter().map(|item| item.end_segment).fold(0, i32::max);
    let segments = lists.read::<Segment>(list.segments, 0..end).into_iter();
    let keys = shape.tiling.forward.keys as usize;
    [
        segments.map(|segment| (segment.start..segment.end).len().div_ceil(keys)).sum(),
        lists.key_items().iter().map(|(item, _)| item.tiles as usize).sum::<usize>(),
    ]
    .map(|steps| steps * shape.packing.parts as usize)
}

#[test]
fn block_causal_takes_the_steps_of_causal() {
    let documents = Documents::from_lengths(&[8192]).unwrap();
    for (group, block) in [(1, 32), (4, 32), (4, 4), (7, 20)] {
        let config = Config::new(group, 1, 128);
        let plain = steps(&documents, &config.clone().causal());
        let blocks = steps(&documents, &config.block_causal(block));
        assert!(
            (0..2).all(|pass| blocks[pass] <= plain[pass] * 101 / 100),
            "{blocks:?}, {plain:?}"
        );
    }
}

#[test]
fn each_item_of_a_prompt_walks_a_completion_once_under_a_window() {
    let documents = Documents::from_lengths(&[1024, 563, 340, 389, 463, 304, 277]).unwrap();
    let documents = documents.with_parents(&[-1, 0, 0, 0, 0, 0, 0]).unwrap();
    let (shape, lists) =
        planned(Family::Sm90, H100, &documents, &Config::new(4, 1, 128).causal().window_left(512));
    let mut walked: BTreeMap<i32, Vec<i32>> = BTreeMap::new();
    for (item, visits) in lists.key_items() {
        let firsts = visits.iter().flat_map(|visit| tiles(visit, &shape)).map(|(first, _)| first);
        walked.entry(item.first_row).or_default().extend(firsts);
    }
    for firsts in walked.values() {
        // Two documents may share the tile in which one of them ends.
        assert!(firsts.len() < BTreeSet::from_iter(firsts).len() + documents.count());
    }
}

#[test]
fn a_sparse_mask_takes_steps_in_proportion_to_what_is_visible() {
    let (documents, config) = (Documents::from_lengths(&[16_384]).unwrap(), Config::new(4, 1, 128));
    let (dense, block) =
        (steps(&documents, &config), |index: usize| 128 * index..128 * (index + 1));
    for one_in in [4, 16, 64] {
        let seen = (0..128 * 128).filter(|at| (at / 128 + at) % one_in == 0);
        let ranges =
            seen.map(|at| MaskRange::new(block(at / 128), block(at % 128), RangeKind::Full));
        let [forward, backward] = steps(&documents.clone().with_ranges(ranges).unwrap(), &config);
        // The forward kernel's tiles do not end where the blocks do.
        assert!(
            forward * one_in <= 2 * dense[0] && backward * one_in == dense[1],
            "{forward} and {backward} for 1 in {one_in} of {dense:?}"
        );
    }
}

#[test]
fn the_largest_problem_has_small_tables_and_32_bit_claims() {
    let tokens = limits::MAX_TOKENS as u32;
    let edge = |column| Edge { column, moves: false };
    let all = vec![Span { rows: 0..tokens, start: edge(0), end: edge(tokens) }];
    let visibility = Visibility { by_query: all.clone(), by_key: all };
    let whole = Vec::from_iter(std::iter::once(0..tokens));
    let block = KeyBlock {
        keys: tokens as usize,
        documents: whole.clone(),
        visibility,
        ..KeyBlock::default()
    };
    let problem = problem_of(whole, vec![block], [limits::MAX_HEADS / 2, 2]);
    let (shape, lists) = lists_of(Family::Sm90, H100, &problem);
    assert!(lists.tables.bytes().len() < 4 * tokens as usize);
    for (list, heads) in [(lists.blocks[0].forward, shape.packs()), (lists.blocks[0].keys, 512)] {
        assert!(list.len() * (heads as usize) < 1 << 31);
    }
}

/// The worked example of `docs/kernels.md`.
#[test]
fn a_short_pack_has_the_items_that_the_manual_shows() {
    let documents = Documents::from_lengths(&[150, 10]).unwrap();
    let (shape, lists) = planned(Family::Sm90, H100, &documents, &Config::new(4, 1, 128).causal());
    let list = lists.blocks[0].forward;
    let forward =
        lists.read::<QueryItem>(list.items, 0..list.len() as i32).into_iter().map(|item| {
            let keys = lists.read::<Segment>(list.segments, item.first_segment..item.end_segment);
            (
                item.first_row..item.end_row,
                Vec::from_iter(keys.iter().map(|keys| keys.start..keys.end)),
            )
        });
    let backward = lists.key_items().into_iter().flat_map(|(item, visits)| {
        visits.into_iter().map(move |Visit { segment, after, ticket, .. }| {
            (item.first_row..item.end_row, segment.start..segment.end, after, ticket)
        })
    });
    let manual = include_str!("../../../../docs/kernels.md");
    let rows = forward
        .map(|(queries, keys)| {
            format!("| Forward | Queries {queries:?} | Keys {:?} | | |", keys[0])
        })
        .chain(backward.map(|(keys, queries, after, ticket)| {
            format!("| Backward | Keys {keys:?} | Queries {queries:?} | {after} | {ticket} |")
        }));
    let table = Vec::from_iter(rows).join("\n");
    assert!(shape.packing.tokens == 16 && manual.contains(&format!("|\n{table}\n\n")), "{table}");
}
