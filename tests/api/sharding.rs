//! How even the balanced sharding is, and how little it moves.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, LogNormal};
use ringattn::*;
use ringattn_support::workloads::Workloads;

/// The most work on a rank over the mean, and the mean megabytes received in both passes.
fn judge(sharding: &Sharding, layers: &[&Config]) -> (f64, f64) {
    let (mut work, mut bytes) = (vec![0.0; sharding.ranks()], 0.0);
    for &layer in layers {
        let schedule = Schedule::new(sharding, &layer.clone().strategy(Strategy::Ring)).unwrap();
        for (rank, work) in work.iter_mut().enumerate() {
            let cost = schedule.cost(rank).unwrap();
            *work += cost.pairs as f64;
            bytes += (cost.forward_received_bytes + cost.backward_received_bytes) as f64;
        }
    }
    let ranks = work.len() as f64;
    (
        work.iter().copied().fold(0.0, f64::max) * ranks / work.iter().sum::<f64>(),
        bytes / ranks / 1e6,
    )
}

fn balanced(documents: &Documents, layers: &[&Config], ranks: usize) -> (f64, f64) {
    judge(&Sharding::balanced(documents, layers, ranks).unwrap(), layers)
}

fn random_pack(seed: u64, tokens: usize, median: f64) -> Documents {
    let (mut random, lengths) =
        (ChaCha8Rng::seed_from_u64(seed), LogNormal::new(median.ln(), 1.4).unwrap());
    let mut offsets = vec![0];
    while let Some(&end) = offsets.last().filter(|&&end| end < tokens) {
        offsets.push(tokens.min(end + 1 + lengths.sample(&mut random) as usize));
    }
    Documents::from_cu_seqlens(&offsets).unwrap()
}

#[test]
fn the_benchmark_workloads_are_even_and_move_little() {
    let workloads = Workloads::standard().parallel;
    assert_eq!(workloads.len(), 4);
    for (workload, most_megabytes) in workloads.iter().zip([1100.0, 470.0, 140.0, 200.0]) {
        let (imbalance, megabytes) =
            balanced(&workload.documents().unwrap(), &[&workload.config()], workload.ranks);
        assert!(
            imbalance <= 1.02 && megabytes <= most_megabytes,
            "{}: {imbalance}, {megabytes} MB",
            workload.name
        );
    }
}

#[test]
fn random_packs_are_even_under_any_mix_of_layers() {
    let full = Config::new(32, 8, 128);
    let causal = full.clone().causal();
    let (window, chunked) = (causal.clone().sliding_window(1024), causal.clone().chunked(2048));
    let models: [&[&Config]; 4] =
        [&[&causal], &[&full], &[&window, &window, &window, &causal], &[&chunked, &causal]];
    for seed in 0..120 {
        let (ranks, median) = ([2, 3, 7, 8, 64][seed % 5], [100.0, 600.0, 4000.0][seed % 3]);
        let (imbalance, _) = balanced(
            &random_pack(seed as u64, 8191 * ranks + seed, median),
            models[seed % 4],
            ranks,
        );
        assert!(imbalance <= 1.02, "seed {seed}: {imbalance}");
    }
}

#[test]
fn named_and_sparse_masks_are_even() -> Result<()> {
    let causal = Config::new(32, 8, 128).causal();
    let long = Documents::from_lengths(&[32_768])?;
    // All the work lies in a few rows, so only a sharding that reads the mask can spread it.
    let lopsided =
        [1000..3000, 20_000..20_500].map(|rows| MaskRange::new(rows, 0..32_768, RangeKind::Full));
    let mut cases = vec![
        (Documents::clean_and_noised(&[12_000, 4000, 384])?, causal.clone().block_causal(32)),
        (long.clone().with_bidirectional([100..9000, 12_000..12_256])?, causal.clone()),
        (long.clone(), causal.sliding_window(512).global_tokens(64)),
        (long.with_ranges(lopsided)?, Config::new(32, 8, 128)),
    ];
    for workload in Workloads::read("benches/masks.json").unwrap().parallel {
        cases.push((workload.documents()?, workload.config()));
    }
    for (documents, config) in cases {
        let (imbalance, _) = balanced(&documents, &[&config], 8);
        assert!(imbalance <= 1.02, "{imbalance} under {:?}", config.mask);
    }
    Ok(())
}

#[test]
fn keys_of_their_own_stay_beside_their_queries() -> Result<()> {
    let keys = Documents::from_lengths(&[500, 77, 77, 500, 77, 500, 500, 77])?;
    let documents = Documents::from_lengths(&[30, 90, 90, 30, 90, 30, 30, 90])?;
    let documents = documents.with_keys(keys.cu_seqlens(), keys.rows())?;
    assert_eq!(balanced(&documents, &[&Config::new(8, 8, 64)], 4), (1.0, 0.0));
    Ok(())
}

#[test]
fn documents_stay_whole_where_that_is_even() {
    let config = Config::new(32, 8, 128).causal();
    let lengths: [&[usize]; 4] = [
        &[4096; 32],
        &[1000, 1000, 24, 24, 24, 1000, 24, 1000],
        &[5; 4000],
        &[1000, 999, 1001, 1000, 1000, 1000, 1002, 998],
    ];
    for lengths in lengths {
        let (_, megabytes) = balanced(&Documents::from_lengths(lengths).unwrap(), &[&config], 4);
        assert_eq!(megabytes, 0.0, "{:?}", &lengths[..8]);
    }
    let families = Documents::from_lengths(&[100, 100, 30, 30, 20, 20])
        .unwrap()
        .with_parents(&[-1, -1, 0, 1, 0, 1])
        .unwrap();
    assert_eq!(balanced(&families, &[&config], 2), (1.0, 0.0));
}

#[test]
fn one_causal_document_is_dealt_as_by_zigzag() {
    let (documents, config) =
        (Documents::from_lengths(&[4096]).unwrap(), Config::new(2, 2, 64).causal());
    assert_eq!(Sharding::balanced(&documents, &[&config], 8), Sharding::zigzag(&documents, 8));
}

#[test]
fn padding_between_documents_stays_in_place_unless_balanced() -> Result<()> {
    let documents = Documents::from_cu_seqlens(&[0, 3, 7, 9])?.with_seqused(&[2, 3, 1])?;
    let (rows, config) = (Vec::from_iter(0..9), Config::new(1, 1, 8).causal());
    let shards = |sharding: Sharding| -> Result<Vec<Vec<i32>>> {
        let shards = (0..sharding.ranks()).map(|rank| sharding.shard(rank, &rows, -1));
        let shards = shards.collect::<Result<Vec<_>>>()?;
        assert_eq!(sharding.unshard(&shards, -1)?, [0, 1, -1, 3, 4, 5, -1, 7, -1]);
        Ok(shards)
    };
    let contiguous = Sharding::contiguous(&documents, 2)?;
    assert_eq!(
        Schedule::new(&contiguous, &config.clone().strategy(Strategy::Ring))?.needed_by(1)?,
        [3..6, 7..8]
    );
    assert_eq!(shards(contiguous)?, [[0, 1, -1, 3, 4], [5, -1, 7, -1, -1]]);
    assert_eq!(shards(Sharding::zigzag(&documents, 2)?)?, [[0, 1, 7, -1, -1], [-1, 3, 4, 5, -1]]);
    let owners = Sharding::from_owners(&documents, &[0, 1, 0, 1, 0, 1, 0, 1, 0], 2)?;
    assert_eq!(shards(owners)?, [[0, -1, 4, -1, -1], [1, 3, 5, 7, -1]]);
    assert_eq!(
        shards(Sharding::balanced(&documents, &[&config], 1)?)?,
        [[0, 1, -1, 3, 4, 5, -1, 7, -1]]
    );
    for shard in shards(Sharding::balanced(&documents, &[&config], 2)?)? {
        assert!(!shard[..3].contains(&-1) && shard[3..] == [-1; 2]);
    }
    Ok(())
}

#[test]
fn a_batch_pads_its_sequences_to_one_length() -> Result<()> {
    let sequence = |length: usize| Sharding::contiguous(&Documents::from_lengths(&[length])?, 2);
    let batch = Batch::packed(&[sequence(0)?, sequence(2)?, sequence(5)?])?;
    let tokens = [&[][..], &[1, 2], &[3, 4, 5, 6, 7]];
    assert_eq!(batch.shard(0, &tokens, 0)?, [0, 0, 0, 1, 0, 0, 3, 4, 5]);
    assert_eq!(batch.shard(1, &tokens, 0)?, [0, 0, 0, 2, 0, 0, 6, 7, 0]);
    assert_eq!(batch.shardings()[1].position_ids(1)?, [1, 0, 0]);
    assert_eq!(batch.shardings()[1].unshard(&[[1, 0, 0], [2, 0, 0]], 0)?, [1, 2]);
    Ok(())
}
