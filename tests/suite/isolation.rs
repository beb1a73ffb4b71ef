//! A document keeps to itself, whatever its neighbours hold and wherever it lies.

use anyhow::{Context, Result, ensure};
use rand::RngExt;
use rand::seq::SliceRandom;
use ringattn::reference::Results;
use ringattn::{Config, Strategy};

use crate::Suite;
use crate::corpus::{Corpus, Document};
use crate::draw::Draw;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    tests!(suite:
        a_bad_neighbour, a_bad_neighbour_among_stripes, any_bad_sample,
        packing, packing_of_completions, any_packing,
        padding_between_documents, a_striped_shared_prompt,
    );
}

const NARROW: Heads = Heads::new(1, 1, 16);
/// Indices of q, k, v and d_out.
const ALL_OPERANDS: [usize; 4] = [0, 1, 2, 3];

fn with_options(mut corpus: Corpus, options: impl FnOnce(Config) -> Config) -> Corpus {
    corpus.tight = corpus.tight.with_options(options);
    corpus
}

/// One corpus under one setup, and its results while all is finite.
struct Clean<'a> {
    backend: Backend,
    setup: Setup,
    corpus: &'a Corpus,
    results: Results,
}

impl<'a> Clean<'a> {
    fn run(backend: Backend, setup: Setup, corpus: &'a Corpus) -> Result<Self> {
        Ok(Self { backend, setup, corpus, results: setup.run(backend, &corpus.tight)? })
    }

    /// Puts `value` in the document's middle row of some operands. No other sample may change a bit.
    /// Returns whether any gradient has stopped being finite.
    fn spoil(&self, document: usize, operands: &[usize], value: f32) -> Result<bool> {
        let Self { backend, setup, corpus, .. } = *self;
        let mut spoiled = corpus.tight.clone();
        let Operands { q, k, v, d_out, .. } = &mut spoiled.operands;
        let mut arrays = [(q, 0), (k, 1), (v, 1), (d_out.as_mut().context("no d_out")?, 0)];
        for &operand in operands {
            let (array, side) = &mut arrays[operand];
            let (rows, width) = (corpus.rows_of(document, *side), array.width());
            if !rows.is_empty() {
                array.values[(rows.start + rows.len() / 2) * width..][..width].fill(value);
            }
        }
        let results = setup.run(backend, &spoiled)?;

        let mut others = corpus.all();
        others.retain(|&other| corpus.lineage(other)[0] != corpus.lineage(document)[0]);
        let others = corpus.pack(&others, || 0, 0)?;
        let of_others = |results| {
            let mut results = others.rows_of(results);
            // It is a sum over all samples.
            results.d_sinks.clear();
            results
        };
        same_bits(&of_others(&self.results), &of_others(&results)).with_context(|| {
            format!("{value} in operands {operands:?} of document {document}, {setup:?}")
        })?;
        Ok([results.d_q, results.d_k, results.d_v].iter().flatten().any(|value| !value.is_finite()))
    }

    fn spoil_in_each_way(&self, document: usize, operands: &[&[usize]]) -> Result<()> {
        for operands in operands {
            for value in [f32::NAN, f32::INFINITY] {
                ensure!(self.spoil(document, operands, value)?, "{value} in {operands:?} was lost");
            }
        }
        Ok(())
    }
}

fn a_bad_neighbour(backend: Backend) -> Result<()> {
    let each = [&[0][..], &[1], &[2], &[3]];
    // The emulator is slow, so on the long document it gets all four at once.
    let on_long = if backend.is_emulated() { &[&ALL_OPERANDS[..]][..] } else { &each };
    for options in [Config::causal, |config| config] {
        for (lengths, bad, operands) in
            [([3000, 10], 1, on_long), ([300, 10], 1, &each), ([10, 150], 0, &each)]
        {
            let corpus = with_options(Corpus::of_lengths(&lengths, NARROW)?, options);
            Clean::run(backend, SOLO, &corpus)?.spoil_in_each_way(bad, operands)?;
        }
    }
    Ok(())
}

fn a_bad_neighbour_among_stripes(backend: Backend) -> Result<()> {
    let hybrid = Strategy::Hybrid { ranks_per_node: 4 };
    for strategy in [Strategy::Ring, Strategy::AllGather, Strategy::Ulysses, hybrid] {
        // Each of a ring's stages has a tile for each document, which is slow on the emulator.
        let has_stages = strategy == Strategy::Ring || strategy == hybrid;
        let count = if has_stages && backend.is_emulated() { 5 } else { 200 };
        let corpus = with_options(Corpus::of_lengths(&vec![20; count], NARROW)?, Config::causal);
        let setup =
            Setup { ranks: 16, placement: Placement::Striped, strategy: Some(strategy), ..SOLO };
        ensure!(Clean::run(backend, setup, &corpus)?.spoil(count / 2, &ALL_OPERANDS, f32::NAN)?);
    }
    Ok(())
}

fn any_bad_sample(backend: Backend) -> Result<()> {
    Draw::each(backend, 10_000.., [20, 150], |draw, corpus, setup| {
        let (document, operand) = (draw.one_of(&corpus.all()), draw.one_of(&ALL_OPERANDS));
        let operands = if draw.sometimes(0.3) { &ALL_OPERANDS[..] } else { &[operand] };
        let value = draw.one_of(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]);
        Clean::run(backend, setup, corpus)?.spoil(document, operands, value).map(drop)
    })
}

/// Packs the documents in each of `orders`. Their out and LSE must have the tight problem's bits.
fn check_packings(
    backend: Backend,
    setup: Setup,
    corpus: &Corpus,
    orders: impl IntoIterator<Item = Vec<usize>>,
    mut gap: impl FnMut() -> usize,
) -> Result<()> {
    let mut corpus = corpus.clone();
    (corpus.tight.operands.d_out, corpus.tight.operands.d_lse) = (None, None);
    let tight = setup.run(backend, &corpus.tight)?;
    for order in orders {
        let pack = corpus.pack(&order, &mut gap, 0)?;
        same_bits(&pack.rows_of(&tight), &setup.run(backend, &pack.problem)?)
            .with_context(|| format!("documents {order:?}, {setup:?}"))?;
    }
    Ok(())
}

fn packing(backend: Backend) -> Result<()> {
    type Options = fn(Config) -> Config;
    let masks: [Options; 3] =
        [Config::causal, |config| config, |config| config.causal().window_left(100)];
    for options in masks {
        for lengths in [&[700, 1348][..], &[3, 5], &[37, 1, 130, 64, 300, 9, 65, 2]] {
            let corpus = with_options(Corpus::of_lengths(lengths, Heads::new(2, 1, 64))?, options);
            let reversed = corpus.all().into_iter().rev().collect();
            let alone = corpus.all().into_iter().filter(|_| lengths.len() > 2).map(|one| vec![one]);
            check_packings(backend, SOLO, &corpus, alone.chain([reversed]), || 0)?;
        }
    }
    Ok(())
}

/// A completion's bits depend neither on its siblings, nor on what lies between it and its prompt.
fn packing_of_completions(backend: Backend) -> Result<()> {
    let family =
        [(300, None), (70, None), (5, Some(0)), (140, Some(0)), (3, Some(1)), (33, Some(0))];
    let documents = family.map(|(length, parent)| Document {
        lengths: [length; 2],
        parent,
        ..Document::default()
    });
    let corpus = with_options(
        Corpus::new(documents.into(), false, Heads::new(3, 1, 64), 1)?,
        Config::causal,
    );
    let orders = [vec![0], vec![0, 5], vec![1, 4, 0, 5, 3, 2], vec![0, 3, 1, 2, 4, 5]];
    check_packings(backend, SOLO, &corpus, orders, || 0)
}

fn any_packing(backend: Backend) -> Result<()> {
    Draw::each(backend, 20_000.., [20, 150], |draw, corpus, setup| {
        // The dropout mask follows a token's index in the batch.
        let corpus = with_options(corpus.clone(), |config| config.dropout(0.0));
        let mut shuffled = corpus.all();
        shuffled.shuffle(&mut draw.random);
        shuffled.truncate(draw.random.random_range(1..=shuffled.len()));
        let mut order = Vec::new();
        for document in shuffled.into_iter().flat_map(|document| corpus.lineage(document)) {
            if !order.contains(&document) {
                order.push(document);
            }
        }
        let setup = Setup { strategy: Some(Strategy::Ulysses), ..setup };
        let gap = || draw.one_of(&[0, 0, 1, 70]);
        check_packings(backend, setup, &corpus, [order], gap)
    })
}

fn padding_between_documents(backend: Backend) -> Result<()> {
    let options = |config: Config| config.causal().dropout(0.3).alibi([0.1, 0.4]);
    let mut corpus = with_options(Corpus::of_lengths(&[2, 3, 1], Heads::new(2, 1, 16))?, options);
    corpus.tight = corpus.tight.with_sinks().with_d_lse();
    let (pack, expected) = (corpus.pack(&corpus.all(), || 1, 0)?, Expected::new(&corpus.tight)?);
    ensure!(pack.problem.documents.cu_seqlens() == [0, 3, 7, 9]);
    same_bits(&pack.rows_of(&expected.exact), &pack.problem.reference().all()?)
        .context("the reference")?;
    check_packings(backend, SOLO, &corpus, [corpus.all()], || 1)?;
    for setup in [SOLO].into_iter().chain([2, 4].into_iter().flat_map(Setup::each_strategy)) {
        for placement in PLACEMENTS {
            pack.check(backend, Setup { placement, ..setup }, &expected)?;
        }
    }
    Ok(())
}

fn a_striped_shared_prompt(backend: Backend) -> Result<()> {
    let child = Document { lengths: [8; 2], parent: Some(0), ..Document::default() };
    let prompt = Document { lengths: [100; 2], ..Document::default() };
    let documents = [vec![prompt], vec![child; 40]].concat();
    let problem = Corpus::new(documents, false, NARROW, 1)?.tight.with_options(Config::causal);
    let expected = Expected::new(&problem)?;
    Setup::each_strategy(8).try_for_each(|setup| {
        Setup { placement: Placement::Striped, ..setup }
            .check(backend, &problem, &expected)
            .map(drop)
    })
}
