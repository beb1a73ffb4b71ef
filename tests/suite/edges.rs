//! Inputs that have broken other libraries' kernels.

use std::f64::consts::LN_2;

use anyhow::{Result, ensure};
use ringattn::reference::Results;
use ringattn::{Config, DType, Documents, Error};
use ringattn_support::backend::is_simulated;
use ringattn_support::expected::from_tensors;

use crate::Suite;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    tests!(suite:
        unwritten_rows, keys_without_queries, queries_without_keys, nothing_at_all,
        many_documents_of_two, many_documents_of_one, bad_offsets, lse_layout, one_key,
        huge_scores, very_low_scores, keys_past_the_end, spare_tile_rows, prefix_shapes,
        repeatability,
    );
    suite.add_for(
        |backend| backend == Backend::Cpu,
        "any_number_of_threads",
        any_number_of_threads,
    );
}

const SMALL: Heads = Heads::new(2, 1, 16);

/// A document of many tiles on any device.
pub const LONG: usize = 1500;

fn zeros(name: &str, values: &[f64]) -> Result<()> {
    close(name, values, &vec![0.0; values.len()], 0.0)
}

fn fill(problem: &mut Problem, q: f32, k: f32) {
    problem.operands.q.values.fill(q);
    problem.operands.k.values.fill(k);
}

fn all_finite(Results { out, d_q, d_k, d_v, .. }: &Results) -> Result<()> {
    ensure!([out, d_q, d_k, d_v].into_iter().flatten().all(|value| value.is_finite()));
    Ok(())
}

fn unwritten_rows(backend: Backend) -> Result<()> {
    let padded = Problem::random(Documents::from_cu_seqlens(&[0, 3, 8])?.padded_to(10)?, SMALL, 1);
    let attention = solo(backend)?;
    let run = |documents: &Documents, operands: &Operands| {
        let plan = attention.plan(documents, &padded.config)?;
        compute_spaced(&attention, &plan, operands, SOLO.spacing)
    };
    let change =
        |change: fn(&Array) -> Array| padded.operands.try_map(|array| anyhow::Ok(change(array)));
    // This leaves NaN in the handle's scratch.
    let all_nan = change(|array| Array::filled(array.shape, array.dtype, f32::NAN))?;
    ensure!(
        run(&Documents::from_lengths(&[10])?, &all_nan)?.d_k.iter().all(|value| value.is_nan())
    );

    let ten = run(&padded.documents, &padded.operands)?;
    let cut = change(|&Array { ref values, shape: [_, heads, dim], dtype }| Array {
        values: values[..8 * heads * dim].to_vec(),
        shape: [8, heads, dim],
        dtype,
    })?;
    let eight = run(&Documents::from_cu_seqlens(&[0, 3, 8])?, &cut)?;
    for (name, ten, eight) in [
        ("out", &ten.out, eight.out),
        ("d_q", &ten.d_q, eight.d_q),
        ("d_k", &ten.d_k, eight.d_k),
        ("d_v", &ten.d_v, eight.d_v),
    ] {
        close(name, &ten[..eight.len()], &eight, 0.0)?;
        zeros(name, &ten[eight.len()..])?;
    }
    Expected::new(&padded)?.check(&ten)
}

fn keys_without_queries(backend: Backend) -> Result<()> {
    let problem = Problem::full(&[0, 5, 0], SMALL)?.with_keys(&[0, 4, 9, 12], 0)?;
    let Results { d_k, d_v, .. } = check(backend, &problem)?;
    [d_k, d_v].iter().try_for_each(|d| zeros("d_k or d_v", &[&d[..4 * 16], &d[9 * 16..]].concat()))
}

fn queries_without_keys(backend: Backend) -> Result<()> {
    let problem = Problem::causal(&[5], SMALL)?.with_keys(&[0, 2], 0)?.with_d_lse();
    let Results { out, lse, d_q, .. } = check(backend, &problem)?;
    zeros("out", &out[..3 * 32])?;
    zeros("d_q", &d_q[..3 * 32])?;
    close("lse", &[&lse[..3], &lse[5..8]].concat(), &[f64::NEG_INFINITY; 6], 0.0)?;

    let problem = problem.with_sinks();
    let sinks = problem.operands.sinks.iter().flat_map(Array::widened);
    close("lse", &firsts(&check(backend, &problem)?.lse, 5), &Vec::from_iter(sinks), 1e-6)?;
    check(backend, &Problem::full(&[5], SMALL)?.with_keys(&[0, 0], 0)?).map(drop)
}

fn nothing_at_all(backend: Backend) -> Result<()> {
    for (offsets, rows) in [(&[0][..], 0), (&[0, 0, 0], 0), (&[0], 3), (&[0, 0], 3)] {
        let documents = Documents::from_cu_seqlens(offsets)?.padded_to(rows)?;
        let results = check(backend, &Problem::random(documents, SMALL, 1).with_sinks())?;
        close("out", &results.out, &vec![0.0; rows * 32], 0.0)?;
        close("d_sinks", &results.d_sinks, &[0.0; 2], 0.0)?;
    }
    let no_queries = check(backend, &Problem::full(&[0], SMALL)?.with_keys(&[0, 3], 0)?)?;
    close("d_k", &no_queries.d_k, &[0.0; 3 * 16], 0.0)
}

fn many_documents_of_two(backend: Backend) -> Result<()> {
    many_documents(backend, 70_000, 2, Heads::new(1, 1, 8))
}

fn many_documents_of_one(backend: Backend) -> Result<()> {
    many_documents(backend, 8_300, 1, Heads::new(16, 2, 128))
}

fn many_documents(backend: Backend, count: usize, length: usize, heads: Heads) -> Result<()> {
    let attention = solo(backend)?;
    let scratch = |lengths: &[usize]| -> Result<usize> {
        let plan = attention.plan(&Documents::from_lengths(lengths)?, &heads.config().causal())?;
        Ok(plan.scratch_bytes(heads.dtype))
    };
    let (many, one) = (scratch(&vec![length; count])?, scratch(&[count * length])?);
    ensure!(many <= one, "{many} bytes of scratch, where one document needs {one}");

    // Each document takes a tile of its own, and a millisecond or more to emulate or simulate.
    let is_slow = backend.is_emulated() || is_simulated(attention.group().device());
    let count = if is_slow { count / 64 } else { count };
    check(backend, &Problem::causal(&vec![length; count], heads)?).map(drop)
}

fn bad_offsets(backend: Backend) -> Result<()> {
    let (attention, problem) = (solo(backend)?, Problem::causal(&[8], SMALL)?);
    let plan = |offsets: &[i32]| {
        attention.plan(&Documents::from_cu_seqlens(offsets)?.padded_to(8)?, &problem.config)
    };
    for (offsets, entry) in [(&[1, 8][..], 0), (&[0, 5, 3, 8], 2), (&[0, 9], 1), (&[0, -1, 8], 1)] {
        let error = plan(offsets).err();
        ensure!(matches!(error, Some(Error::Entry { index, .. }) if index == entry), "{error:?}");
    }
    ensure!(matches!(plan(&[]), Err(Error::Invalid { name: "cu_seqlens", .. })));
    let results = compute_spaced(&attention, &plan(&[0, 8])?, &problem.operands, SOLO.spacing)?;
    Expected::new(&problem)?.check(&results)
}

fn lse_layout(backend: Backend) -> Result<()> {
    let lse = check(backend, &Problem::causal(&[1, 4], Heads::new(6, 2, 16))?.probe())?.lse;
    close("lse", &lse, &[1.0, 1.0, 2.0, 3.0, 4.0].map(f64::ln).repeat(6), 1e-5)
}

fn one_key(backend: Backend) -> Result<()> {
    let mut problem = Problem::full(&[1], Heads { dtype: DType::F16, ..Heads::new(1, 1, 16) })?;
    fill(&mut problem, 4.0, -4.0);
    let Results { d_q, d_k, d_v, .. } = check(backend, &problem)?;
    close("d_q and d_k", &[d_q, d_k].concat(), &[0.0; 32], 1e-5)?;
    close("d_v", &d_v, &problem.operands.d_out.map_or(vec![], |d_out| d_out.widened()), 0.0)
}

fn huge_scores(backend: Backend) -> Result<()> {
    const HUGE: f32 = 133_120.0;
    for dim in [64, 128] {
        let mut problem = Problem::full(&[1], Heads::new(1, 1, dim))?;
        fill(&mut problem, HUGE, HUGE);
        problem.operands.v.values.fill(HUGE);
        let results = SOLO.run(backend, &problem)?;
        close("out", &results.out, &problem.operands.v.widened(), 0.0)?;
        all_finite(&results)?;
    }
    Ok(())
}

fn very_low_scores(backend: Backend) -> Result<()> {
    let mut problem = Problem::full(&[2], Heads::new(1, 1, 64))?;
    fill(&mut problem, 32.0, -32.0);
    problem.operands.v.set_rows(|row| [1.0, 3.0][row]);
    for setup in [SOLO].into_iter().chain(Setup::each_strategy(2)) {
        let results = setup.run(backend, &problem)?;
        close("out", &results.out, &[2.0; 128], 0.0)?;
        // Two steps of an f32 of this size.
        close("lse", &results.lse, &[LN_2 - 8192.0; 2], 2e-3)?;
        all_finite(&results)?;
    }
    Ok(())
}

/// A tile's missing keys score 0, far above the LSE, so `exp(score - lse)` overflows unless masked.
fn keys_past_the_end(backend: Backend) -> Result<()> {
    for lengths in [&[2][..], &[LONG, 2]] {
        let mut problem = Problem::causal(lengths, Heads::new(1, 1, 128))?;
        fill(&mut problem, 3.0, -3.0);
        all_finite(&SOLO.run(backend, &problem)?)?;
    }
    Ok(())
}

fn spare_tile_rows(backend: Backend) -> Result<()> {
    const DIM: usize = 32;
    let clean = Problem::causal(&[45, 30], Heads::new(21, 3, DIM))?;
    let mut dirty = clean.clone();
    let Operands { q, k, v, d_out, .. } = &mut dirty.operands;
    for array in [q, k, v].into_iter().chain(d_out) {
        let third = array.width() / 3;
        array.values.chunks_mut(third).skip(1).step_by(3).for_each(|heads| heads.fill(f32::NAN));
    }
    let (clean, dirty) = (check(backend, &clean)?, SOLO.run(backend, &dirty)?);
    for (name, clean, dirty, third) in [
        ("out", clean.out, dirty.out, 7 * DIM),
        ("lse", clean.lse, dirty.lse, 7 * 75),
        ("d_q", clean.d_q, dirty.d_q, 7 * DIM),
        ("d_k", clean.d_k, dirty.d_k, DIM),
        ("d_v", clean.d_v, dirty.d_v, DIM),
    ] {
        for (index, (clean, dirty)) in clean.chunks(third).zip(dirty.chunks(third)).enumerate() {
            match index % 3 {
                1 => ensure!(dirty.iter().all(|value| value.is_nan()), "{name} hides NaN"),
                _ => close(name, dirty, clean, 0.0)?,
            }
        }
    }
    Ok(())
}

fn prefix_shapes(backend: Backend) -> Result<()> {
    type Options = fn(Config) -> Config;
    let cases: [(&[usize], &[i32], Options); 4] = [
        (&[1, 2, 1], &[-1, 0, 0], |config| config.window_left(1)),
        (&[1, 1, 1], &[-1, -1, 0], |config| config),
        (&[70, 65, 3, 130, 9], &[-1, 0, 0, 1, 3], |config| config.alibi([0.1, 0.02])),
        (&[70, 65, 0, 130, 9], &[-1, 0, 1, 2, 0], |config| config.window_left(100).chunked(150)),
    ];
    for (lengths, parents, options) in cases {
        let mut shared = Problem::causal(lengths, SMALL)?.with_options(options);
        shared.documents = shared.documents.with_parents(parents)?;
        let exact = from_unshared_copies(&shared)?;
        let expected = Expected { exact, ..Expected::new(&shared)? };
        for setup in [SOLO].into_iter().chain(Setup::each_strategy(2)) {
            setup.check(backend, &shared, &expected)?;
        }
    }
    Ok(())
}

/// The reference's results with each document behind a private copy of its ancestors.
fn from_unshared_copies(shared: &Problem) -> Result<Results> {
    let (documents, offsets) = (&shared.documents, shared.documents.cu_seqlens());
    // For each row of the copies, its source, and whether it is the document's own.
    let (mut sources, mut lengths) = (Vec::new(), Vec::new());
    for document in 0..documents.count() {
        let lineage =
            Vec::from_iter(std::iter::successors(Some(document), |&at| documents.parent(at)));
        let rows = |&at: &usize| {
            (offsets[at]..offsets[at + 1]).map(move |row| (row as usize, at == document))
        };
        lengths.push(lineage.iter().flat_map(rows).count());
        sources.extend(lineage.iter().rev().flat_map(rows));
    }
    let mut operands = shared.operands.try_map(|array| {
        let rows = sources
            .iter()
            .flat_map(|(row, _)| &array.values[row * array.width()..][..array.width()]);
        let shape = [sources.len(), array.shape[1], array.shape[2]];
        anyhow::Ok(Array { values: rows.copied().collect(), shape, dtype: array.dtype })
    })?;
    // A copied ancestor's output is in no loss.
    let d_out = operands.d_out.iter_mut().flat_map(|d_out| d_out.values.chunks_mut(32));
    d_out.zip(&sources).filter(|(_, (_, own))| !own).for_each(|(row, _)| row.fill(0.0));
    let documents = Documents::from_lengths(&lengths)?;
    let copies =
        Problem { documents, operands, config: shared.config.clone() }.reference().all()?;

    let fold = |values: &[f64], with_ancestors: bool| {
        let width = values.len() / sources.len();
        let mut sums = vec![0.0; shared.documents.rows() * width];
        for (values, &(row, own)) in values.chunks(width).zip(&sources) {
            let sums = sums[row * width..].iter_mut().zip(values);
            sums.filter(|_| own || with_ancestors).for_each(|(sum, value)| *sum += value);
        }
        sums
    };
    Ok(from_tensors([
        fold(&copies.out, false),
        copies.lse.chunks(sources.len()).flat_map(|head| fold(head, false)).collect(),
        fold(&copies.d_q, true),
        fold(&copies.d_k, true),
        fold(&copies.d_v, true),
        Vec::new(),
        copies.max_logit.clone(),
    ]))
}

/// The emulator gets fewer runs. It orders its lanes and blocks at random, so a race shows sooner.
fn repeatability(backend: Backend) -> Result<()> {
    let repeats = if backend.is_emulated() { 3 } else { 19 };
    let problem = Problem::causal(&[700, 1348], Heads::new(8, 2, 64))?;
    Setup { repeats, ..SOLO }.check(backend, &problem, &Expected::new(&problem)?).map(drop)
}

fn any_number_of_threads(backend: Backend) -> Result<()> {
    let problem =
        Problem::causal(&[1500, 300], Heads { dtype: DType::F32, ..Heads::new(8, 1, 24) })?;
    let attention = solo(backend)?;
    let plan = attention.plan(&problem.documents, &problem.config)?;
    let run = |threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
        pool.install(|| compute_spaced(&attention, &plan, &problem.operands, SOLO.spacing))
    };
    let first = run(1)?;
    [2, 3, 16].into_iter().try_for_each(|threads| same_bits(&first, &run(threads)?))
}
