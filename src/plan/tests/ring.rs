//! How a ring deals keys into stages, and adds up the gradients that come back.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::case::case;
use super::shard;
use crate::plan::rank_schedule::RankSchedule;
use crate::plan::returns::Place;
use crate::rows::Rows;
use crate::{Config, Documents, Schedule, Sharding, Strategy};

fn schedules(sharding: &Sharding, config: &Config) -> Vec<RankSchedule<Rows>> {
    let schedule = Schedule::new(sharding, config).unwrap();
    let of_rank = |rank| schedule.of_rank(rank, Rows::clone).unwrap().remove(0).0;
    (0..sharding.ranks()).map(of_rank).collect()
}

/// For each rank and each stage after the home stage, the ranks whose keys arrive.
fn sources(sharding: &Sharding) -> Vec<Vec<Vec<usize>>> {
    let config = Config::new(1, 1, 8).causal().strategy(Strategy::Ring);
    let of_rank = |own: RankSchedule<Rows>| {
        let stages = own.stages[1..].iter().map(|stage| {
            stage.hops.iter().flat_map(|hop| &hop.sources).map(|source| source.rank).collect()
        });
        stages.collect()
    };
    schedules(sharding, &config).into_iter().map(of_rank).collect()
}

#[test]
fn one_long_document_goes_around_a_rank_at_a_time() {
    let (ranks, documents) = (8, Documents::from_lengths(&[4096]).unwrap());
    let zigzag = sources(&Sharding::zigzag(&documents, ranks).unwrap());
    let contiguous = sources(&Sharding::contiguous(&documents, ranks).unwrap());
    for rank in 0..ranks {
        let behind = (1..ranks).map(|distance| vec![(rank + ranks - distance) % ranks]);
        assert_eq!(zigzag[rank], Vec::from_iter(behind));
        let earlier = (1..ranks).map(|distance| Vec::from_iter(rank.checked_sub(distance)));
        assert_eq!(contiguous[rank], Vec::from_iter(earlier));
    }
}

#[test]
fn keys_that_fit_one_block_take_one_stage() {
    // Ranks 1 to 3 hold a third each of the first document's start, and a document of their own.
    let owners = [(1, 10), (2, 10), (3, 10), (0, 40), (1, 30), (2, 30), (3, 30)];
    let owners = Vec::from_iter(owners.into_iter().flat_map(|(rank, rows)| vec![rank; rows]));
    let documents = Documents::from_lengths(&[70, 30, 30, 30]).unwrap();
    let found = sources(&Sharding::from_owners(&documents, &owners, 4).unwrap());
    assert_eq!(found, [[vec![3, 2, 1]], [vec![]], [vec![1]], [vec![2, 1]]]);
}

#[test]
fn a_rank_that_is_long_busy_with_its_own_keys_takes_the_last_stages() {
    let documents =
        Documents::from_lengths(&[4700, 2300, 1700, 1200, 1100, 900, 600, 300]).unwrap();
    let config = Config::new(1, 1, 8).causal();
    let found = sources(&Sharding::balanced(&documents, &[&config], 8).unwrap());
    assert!(found[0].len() < 7 && found.iter().any(|stages| stages[0].is_empty()));
    assert!(found.iter().all(|stages| stages.is_sorted_by_key(|ranks| !ranks.is_empty())));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn blocks_have_the_planned_sizes_and_no_more_keys_than_a_rank(case in case(), ranks in 2..9usize, kind: u64) {
        let (documents, config) = case.build();
        let all = schedules(&shard(&documents, &config, ranks, kind), &config.strategy(Strategy::Ring));
        let most_held = all.iter().map(|own| own.held_keys.len()).max().unwrap();
        for own in &all {
            let blocks = Vec::from_iter(own.stages.iter().filter(|stage| stage.receives()));
            let sizes = own.extents.blocks;
            prop_assert_eq!(blocks.len(), sizes.count);
            prop_assert_eq!(blocks.iter().map(|stage| stage.keys).max().unwrap_or(0), sizes.largest);
            prop_assert!(sizes.largest <= most_held);
            prop_assert!(sizes.largest_joined == 0 || blocks.iter().all(|stage| stage.keys >= blocks[0].keys));
            let sources = blocks.iter().flat_map(|stage| &stage.hops).flat_map(|hop| &hop.sources);
            for rows in sources.map(|source| &source.block_rows) {
                prop_assert!(rows.runs().len() == 1 || rows.len() <= sizes.largest_joined);
            }
        }
    }

    #[test]
    fn each_gradient_is_added_once_and_rounded_only_at_the_end(case in case(), ranks in 2..9usize, kind: u64, gathers: bool) {
        let (documents, config) = case.build();
        let strategy = if gathers { Strategy::AllGather } else { Strategy::Ring };
        for own in schedules(&shard(&documents, &config, ranks, kind), &config.strategy(strategy)) {
            // The terms that each row holds, as the rank that they came from and their key.
            let mut results = BTreeMap::from_iter(own.held_keys.iter().map(|key| (key, Vec::new())));
            let (mut expected, mut sums) = (results.clone(), BTreeMap::new());
            for target in own.stages.iter().flat_map(|stage| &stage.hops).flat_map(|hop| &hop.targets) {
                target.rows.iter().for_each(|key| expected.get_mut(&key).unwrap().push((target.rank, key)));
                for addition in &target.additions {
                    for (index, key) in target.rows.at(&addition.rows).iter().enumerate() {
                        let row = |rows: &Rows| rows.nth(index as u32) as usize;
                        let mut terms = match &addition.so_far {
                            Place::Result(rows) => results.remove(&row(rows)).filter(Vec::is_empty),
                            Place::Sums(rows) => sums.remove(&row(rows)),
                        }
                        .unwrap();
                        terms.push((target.rank, key));
                        let replaced = match &addition.to {
                            Place::Result(rows) => results.insert(row(rows), terms),
                            Place::Sums(rows) => {
                                prop_assert!(row(rows) < own.extents.summed_keys());
                                sums.insert(row(rows), terms)
                            }
                        };
                        prop_assert!(replaced.is_none());
                    }
                }
            }
            prop_assert_eq!(results, expected);
        }
    }
}
