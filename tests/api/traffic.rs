//! What plans say about bytes and buffers is what happens.

use ringattn::*;
use ringattn_support::problem::Operands;

use crate::fixture::{Counting, refused};

const STRATEGIES: [Strategy; 4] = [
    Strategy::Ring,
    Strategy::AllGather,
    Strategy::Ulysses,
    Strategy::Hybrid { ranks_per_node: 2 },
];

fn costs(sharding: &Sharding, config: &Config) -> Vec<RankCost> {
    let schedule = Schedule::new(sharding, config).unwrap();
    (0..sharding.ranks()).map(|rank| schedule.cost(rank).unwrap()).collect()
}

fn one_document(tokens: usize, ranks: usize) -> Sharding {
    Sharding::zigzag(&Documents::from_lengths(&[tokens]).unwrap(), ranks).unwrap()
}

#[test]
fn planned_bytes_are_the_bytes_that_move() {
    let rows = [&[61, 3, 0, 30][..], &[5], &[17, 40]]
        .map(|lengths| Documents::from_lengths(lengths).unwrap());
    let shapes = [[8, 4, 8], [6, 2, 8], [7, 7, 8], [2, 1, 8]];
    for (case, ranks) in (0..64).zip([2, 4, 6].into_iter().cycle()) {
        let shape = shapes[case / 4 % 4];
        let config =
            Config::new(shape[0], shape[1], shape[2]).causal().strategy(STRATEGIES[case % 4]);
        let config =
            if case / 16 % 2 == 0 { config.heads_k_stride(1) } else { config.sliding_window(9) };
        let shardings = rows
            .each_ref()
            .map(|documents| Sharding::balanced(documents, &[&config], ranks).unwrap());
        let batch =
            if case < 32 { Batch::packed(&shardings) } else { Batch::sequential(&shardings) }
                .unwrap();
        Threads::run(ranks, |threads| {
            let counting = Counting::new(threads);
            let attention = Attention::new(Device::cpu(), counting.clone())?;
            let plan = attention.plan(&batch, &config)?;
            let (operands, cost) =
                (Operands::random(&Device::cpu(), plan.rows(), shape), plan.cost());
            counting.take();
            let saved = attention.forward(&plan, &operands.inputs())?;
            assert_eq!(
                counting.take(),
                [cost.forward_received_bytes, cost.forward_sent_bytes],
                "{plan:?}"
            );
            attention.backward(&plan, &operands.inputs(), &saved, operands.upstream().unwrap())?;
            assert_eq!(
                counting.take(),
                [cost.backward_received_bytes, cost.backward_sent_bytes],
                "{plan:?}"
            );
            Ok::<_, Error>(())
        })
        .unwrap();
    }
}

#[test]
fn a_window_cuts_the_bytes_to_the_keys_it_reaches() {
    let sharding = Sharding::contiguous(&Documents::from_lengths(&[4096]).unwrap(), 4).unwrap();
    for strategy in [Strategy::Ring, Strategy::AllGather] {
        let received = |config: Config| {
            let costs = costs(&sharding, &config.strategy(strategy));
            Vec::from_iter(costs.iter().map(|cost| cost.forward_received_bytes / (2 * 2 * 64 * 2)))
        };
        assert_eq!(received(Config::new(4, 2, 64).causal()), [0, 1024, 2048, 3072]);
        assert_eq!(received(Config::new(4, 2, 64).causal().window_left(100)), [0, 100, 100, 100]);
    }
}

#[test]
fn a_ring_holds_two_blocks_however_many_ranks_there_are() {
    for stride in [1, 2, 8] {
        let config = Config::new(32, 8, 128).strategy(Strategy::Ring).heads_k_stride(stride);
        let [few, many] =
            [3, 512].map(|ranks| costs(&one_document(4096 * ranks, ranks), &config)[1]);
        let block = (4096 * stride * 2 * 128 * 2) as u64;
        assert!((2 * block..2 * block + 2048).contains(&few.key_block_bytes));
        assert_eq!(
            (many.key_block_bytes, many.buffer_bytes),
            (few.key_block_bytes, few.buffer_bytes)
        );
    }
}

#[test]
fn buffers_are_linear_in_tokens() {
    for strategy in STRATEGIES {
        let config = Config::new(32, 8, 128).causal().strategy(strategy).heads_k_stride(2);
        let [small, large] =
            [1, 10].map(|times| costs(&one_document(8192 * times, 4), &config)[0].buffer_bytes);
        assert!((9 * small..=10 * small).contains(&large), "{strategy}");
    }
}

#[test]
fn the_automatic_choice_is_the_fastest_that_fits() {
    let config = Config::new(32, 8, 128).causal();
    let documents = Documents::from_lengths(&[40_000, 300, 9_000, 16_236]).unwrap();
    let sharding = Sharding::balanced(&documents, &[&config], 4).unwrap();
    let judge = |config: &Config| {
        let costs = costs(&sharding, config);
        let bytes = costs.iter().map(|cost| cost.buffer_bytes).max().unwrap();
        (costs.iter().map(|cost| cost.modelled_time).max().unwrap(), bytes as usize)
    };
    let fixed = STRATEGIES[..3].iter().flat_map(|&strategy| {
        [1, 2, 4, 8].map(|stride| config.clone().strategy(strategy).heads_k_stride(stride))
    });
    let choices = Vec::from_iter(fixed.map(|config| judge(&config)));
    for &(_, budget) in &choices {
        let (time, bytes) = judge(&config.clone().memory_budget(budget));
        assert!(bytes <= budget);
        assert_eq!(time, choices.iter().filter(|(_, bytes)| *bytes <= budget).min().unwrap().0);
    }
    let least = choices.iter().map(|(_, bytes)| bytes).min().unwrap();
    refused(
        Schedule::new(&sharding, &config.memory_budget(least - 1)),
        &[&format!("at least {least} bytes")],
    );
}

#[test]
fn slow_links_between_nodes_keep_ulysses_inside_them() {
    let config = Config::new(32, 8, 128).causal();
    let contiguous =
        Sharding::contiguous(&Documents::from_lengths(&[1 << 16]).unwrap(), 8).unwrap();
    assert_eq!(Schedule::new(&contiguous, &config).unwrap().strategy(), Strategy::Ulysses);
    let chosen = Schedule::new(&one_document(1 << 17, 64), &config).unwrap().strategy();
    assert_eq!(chosen, Strategy::Hybrid { ranks_per_node: 8 });
}
