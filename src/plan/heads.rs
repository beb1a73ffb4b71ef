//! How the members of a team share out the heads.

use std::ops::Range;

use super::holding::Side;
use crate::Config;
use crate::intervals::even_share;

/// Some query heads and the KV heads they use. Each of those KV heads has equally many of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Heads {
    pub query: Range<usize>,
    pub kv: Range<usize>,
}

impl Heads {
    /// Members take whole KV heads while there are enough. Past that, several take the same KV
    /// head and split its query heads; a member left without a query head idles.
    pub fn of_member(config: &Config, member: usize, members: usize) -> Self {
        let (kv_heads, group) = (config.kv_heads, config.group());
        if members <= kv_heads {
            let kv = even_share(kv_heads, member, members);
            return Self { query: kv.start * group..kv.end * group, kv };
        }
        let head = ((member + 1) * kv_heads - 1) / members;
        let sharers = even_share(members, head, kv_heads);
        let mine = even_share(group, member - sharers.start, sharers.len());
        if mine.is_empty() {
            return Self::default();
        }
        Self { query: head * group + mine.start..head * group + mine.end, kv: head..head + 1 }
    }

    pub fn group(&self) -> usize {
        self.query.len().checked_div(self.kv.len()).unwrap_or(0)
    }

    /// The `index`th run of `stride` KV heads. It may be short, or empty.
    pub fn chunk(&self, index: usize, stride: usize) -> Self {
        let [from, to] = [index, index + 1].map(|index| (index * stride).min(self.kv.len()));
        let (query, kv) = (self.query.start, self.kv.start);
        Self {
            query: query + from * self.group()..query + to * self.group(),
            kv: kv + from..kv + to,
        }
    }

    pub fn of(&self, side: Side) -> Range<usize> {
        [&self.query, &self.kv][side as usize].clone()
    }

    pub fn count(&self) -> HeadCount {
        HeadCount { query: self.query.len(), kv: self.kv.len() }
    }
}

/// A number of heads, from which the sizes of rows follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct HeadCount {
    pub query: usize,
    pub kv: usize,
}

impl HeadCount {
    /// The heads of this many queries and keys together.
    pub fn of_rows(self, [queries, keys]: [usize; 2]) -> Self {
        Self { query: self.query * queries, kv: self.kv * keys }
    }

    pub fn minus(self, other: Self) -> Self {
        Self { query: self.query - other.query, kv: self.kv - other.kv }
    }
}

impl std::iter::Sum for HeadCount {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |a, b| Self { query: a.query + b.query, kv: a.kv + b.kv })
    }
}
