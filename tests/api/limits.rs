//! The stated limits can be reached, and not passed.

use ringattn::limits::*;
use ringattn::*;
use ringattn_support::problem::Operands;

use crate::fixture::{devices, refused};

#[track_caller]
fn assert_past<T: std::fmt::Debug>(result: Result<T>, expected: usize) {
    assert!(matches!(result, Err(Error::Limit { limit, .. }) if limit == expected), "{result:?}");
}

#[test]
fn sizes_past_a_limit_are_refused() {
    let small = Documents::from_lengths(&[8]).unwrap();
    assert_past(Documents::from_cu_seqlens(&[0, MAX_TOKENS + 1]), MAX_TOKENS);
    assert_past(Documents::from_cu_seqlens(&[0, u128::MAX]), MAX_TOKENS);
    assert_past(Documents::from_lengths(&[MAX_TOKENS, 1]), MAX_TOKENS);
    assert_past(Documents::from_lengths(&[1, i128::MAX]), MAX_TOKENS);
    assert_past(small.clone().padded_to(usize::MAX), MAX_TOKENS);
    assert_past(Documents::from_lengths(&vec![0u8; MAX_DOCUMENTS + 1]), MAX_DOCUMENTS);
    assert_past(Sharding::zigzag(&small, MAX_RANKS + 1), MAX_RANKS);
    assert_past(Sharding::contiguous(&small, usize::MAX), MAX_RANKS);
    assert_past(Schedule::new(&small, &Config::new(MAX_HEADS + 1, 1, 8)), MAX_HEADS);
    assert_past(Schedule::new(&small, &Config::new(1, 1, usize::MAX)), MAX_HEAD_DIM);

    let chain = |depth: usize| {
        let parents = Vec::from_iter(-1..depth as i64);
        Documents::from_lengths(&vec![1; depth + 1])?.with_parents(&parents)
    };
    chain(MAX_PREFIX_DEPTH).unwrap();
    assert_past(chain(MAX_PREFIX_DEPTH + 1), MAX_PREFIX_DEPTH);

    let half = Sharding::contiguous(&small.padded_to(MAX_TOKENS / 2).unwrap(), 1).unwrap();
    Batch::packed(&vec![half.clone(); 2]).unwrap();
    assert_past(Batch::packed(&vec![half; 3]), MAX_TOKENS);
}

#[test]
fn the_largest_problem_is_scheduled_without_overflow() {
    let documents = Documents::from_lengths(&[MAX_TOKENS]).unwrap();
    let config = Config::new(MAX_HEADS, MAX_HEADS, MAX_HEAD_DIM);
    for ranks in [1, 1024, MAX_RANKS] {
        let schedule =
            Schedule::new(&Sharding::balanced(&documents, &[&config], ranks).unwrap(), &config)
                .unwrap();
        let pairs: u64 = (0..ranks).map(|rank| schedule.cost(rank).unwrap().pairs).sum();
        assert_eq!(pairs, (MAX_TOKENS * MAX_TOKENS * MAX_HEADS) as u64);
    }
}

#[test]
fn sixteen_million_tokens_are_planned_on_each_device() {
    let documents = Documents::from_lengths(&[1 << 23, 1, (1 << 23) - 1]).unwrap();
    for device in devices().into_iter().map(|open| open()) {
        let plan = Attention::new(device, Solo)
            .unwrap()
            .plan(&documents, &Config::new(8, 2, 64).causal().sliding_window(512));
        assert_eq!(plan.unwrap().rows(), 1 << 24);
    }
}

#[test]
fn running_out_of_memory_leaves_the_handle_usable() {
    for device in devices().into_iter().map(|open| open()) {
        let attention = Attention::new(device.clone(), Solo).unwrap();
        let plan = attention
            .plan(&Documents::from_lengths(&[8]).unwrap(), &Config::new(2, 1, 16))
            .unwrap();
        let operands = Operands::random(&device, 8, [2, 1, 16]);
        let expected = operands.run(&attention, &plan).unwrap();
        assert!(matches!(
            Tensor::zeros(&device, DType::F32, [1 << 50]),
            Err(Error::OutOfMemory { .. })
        ));
        refused(Tensor::zeros(&device, DType::F32, [usize::MAX; 4]), &["address space"]);
        assert_eq!(operands.run(&attention, &plan).unwrap(), expected);
    }
}
