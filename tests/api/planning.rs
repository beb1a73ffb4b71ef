//! Planning takes memory in proportion to the batch.

use ringattn::limits::MAX_TOKENS;
use ringattn::{
    Attention, Communicator, Config, Documents, Error, MaskRange, RangeKind, Schedule, Sharding,
    Solo, Strategy, Threads,
};
use ringattn_support::heap;

use crate::fixture::devices;

#[global_allocator]
static ALLOCATOR: heap::Metered = heap::Metered;

fn peak_bytes<T>(work: impl FnOnce() -> Result<T, Error>) -> Result<usize, Error> {
    let (outcome, bytes) = heap::thread_peak_of(work);
    outcome.map(|_| bytes)
}

/// The most bytes that planning holds, as a mean over 8 ranks. The children of `prompts` prompts
/// alternate, and token i is on rank i mod 8.
fn striped_peak(
    open: fn() -> ringattn::Device,
    config: &Config,
    prompts: usize,
    [length, children]: [usize; 2],
) -> usize {
    const RANKS: usize = 8;
    let lengths = [vec![length; prompts], vec![8; children]].concat();
    let parents =
        (0..lengths.len()).map(|at| if at < prompts { -1 } else { (at % prompts) as i64 });
    let documents =
        Documents::from_lengths(&lengths).unwrap().with_parents(&Vec::from_iter(parents)).unwrap();
    let owners = Vec::from_iter((0..documents.tokens()).map(|token| token % RANKS));
    let sharding = Sharding::from_owners(&documents, &owners, RANKS).unwrap();
    let peaks = Threads::run(RANKS, |threads| {
        let ranks = threads.size();
        let attention = Attention::new(open(), threads)?;
        peak_bytes(|| attention.plan(&sharding, config)).map(|peak| peak / ranks)
    });
    peaks.unwrap().into_iter().sum()
}

#[test]
fn a_striped_shared_prompt_takes_memory_in_proportion_to_its_tokens() {
    let causal = Config::new(4, 2, 64).causal();
    let cases = [
        (causal.clone().strategy(Strategy::Ring), 1, 1024),
        (causal.clone().strategy(Strategy::AllGather), 1, 256),
        (causal.clone().strategy(Strategy::Ring), 2, 256),
        (causal.strategy(Strategy::Ring).window_left(20), 1, 256),
    ];
    for (device, open) in devices().into_iter().enumerate() {
        for (config, prompts, length) in &cases {
            let [small, large] = [length / 8, *length]
                .map(|length| striped_peak(open, config, *prompts, [length, 16 * length]));
            // Eight times the tokens, and 64 times the prompt × children.
            assert!(
                large <= 10 * small,
                "{small} and {large} bytes, device {device}, {prompts} prompts, {config:?}"
            );
        }
    }
}

#[test]
fn a_wide_window_over_a_striped_prompt_takes_memory_in_proportion_to_its_tokens() {
    for open in devices() {
        let [small, large] = [4096, 32768].map(|length| {
            let config = Config::new(4, 2, 64).causal().window_left(length / 2);
            striped_peak(open, &config.strategy(Strategy::AllGather), 1, [length, length / 4])
        });
        assert!(large <= 10 * small, "{small} and {large} bytes");
    }
}

#[test]
#[cfg(feature = "emulator")]
fn completions_scattered_past_the_limit_are_refused_before_they_are_listed() {
    let (prompt, completions) = (1 << 18, 1 << 13);
    let lengths = [vec![prompt; 2], vec![1; completions]].concat();
    let parents =
        Vec::from_iter([-1, -1].into_iter().chain((0..completions as i64).map(|at| at % 2)));
    let documents = Documents::from_lengths(&lengths).unwrap().with_parents(&parents).unwrap();
    for open in &devices()[1..] {
        let attention = Attention::new(open(), Solo).unwrap();
        let (refused, bytes) =
            heap::thread_peak_of(|| attention.plan(&documents, &Config::new(1, 1, 64).causal()));
        let limit = ringattn::limits::MAX_MEETINGS;
        assert!(matches!(refused, Err(Error::Limit { limit: stated, .. }) if stated == limit));
        assert!(bytes < 16 << 20, "{bytes} bytes");
    }
}

/// Each block of 64 queries sees 8 blocks of keys all over the document, and its first key.
fn sparse(blocks: usize) -> Result<Documents, Error> {
    let (tokens, block) = (64 * blocks, |index: usize| 64 * index..64 * (index + 1));
    let seen = (0..8 * blocks).map(|at| (block(at / 8), block(at * 7919 % blocks)));
    let ranges = seen.chain([(0..tokens, 0..1)]);
    Documents::from_lengths(&[tokens])?
        .with_ranges(ranges.map(|(queries, keys)| MaskRange::new(queries, keys, RangeKind::Full)))
}

#[test]
fn a_sparse_mask_takes_memory_in_proportion_to_its_ranges() {
    for open in devices() {
        let (attention, config) = (Attention::new(open(), Solo).unwrap(), Config::new(4, 1, 64));
        let [small, large] = [512, 4096]
            .map(|blocks| peak_bytes(|| attention.plan(&sparse(blocks)?, &config)).unwrap());
        assert!(large <= 10 * small, "{small} and {large} bytes");
    }
}

#[test]
#[cfg(feature = "emulator")]
fn tall_ranges_past_the_limit_are_refused_before_they_are_listed() {
    let tokens = 1 << 20;
    let columns =
        (0..2000).map(|key| MaskRange::new(0..tokens, 2 * key..2 * key + 1, RangeKind::Full));
    let documents = Documents::from_lengths(&[tokens]).unwrap().with_ranges(columns).unwrap();
    for open in &devices()[1..] {
        let attention = Attention::new(open(), Solo).unwrap();
        let (refused, bytes) =
            heap::thread_peak_of(|| attention.plan(&documents, &Config::new(1, 1, 64)));
        assert!(matches!(refused, Err(Error::Limit { limit: ringattn::limits::MAX_MEETINGS, .. })));
        assert!(bytes < 16 << 20, "{bytes} bytes");
    }
}

#[test]
fn the_number_of_chunks_costs_a_schedule_nothing() {
    let peak = |tokens: usize, chunk: usize| {
        let config = Config::new(1, 1, 8).causal().chunked(chunk);
        let documents = Documents::from_lengths(&[tokens]).unwrap();
        peak_bytes(|| Schedule::new(&Sharding::balanced(&documents, &[&config], 8)?, &config))
            .unwrap()
    };
    for chunk in [1, 2, 3] {
        assert!(peak(MAX_TOKENS, chunk) <= 2 * peak(1024, chunk), "chunks of {chunk}");
    }
}

#[test]
fn chunks_of_one_cost_a_plan_about_as_much_as_a_window() {
    let (documents, config) =
        (Documents::from_lengths(&[1 << 20]).unwrap(), Config::new(1, 1, 8).causal());
    for open in devices() {
        let attention = Attention::new(open(), Solo).unwrap();
        let [window, chunks] = [config.clone().window_left(0), config.clone().chunked(1)]
            .map(|config| peak_bytes(|| attention.plan(&documents, &config)).unwrap());
        assert!(chunks <= 2 * window, "{chunks} and {window} bytes");
    }
}
