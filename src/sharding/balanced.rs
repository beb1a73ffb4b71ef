use crate::plan::rows::Rows;
use crate::{Config, Documents};

pub(super) fn assign(documents: &Documents, _layers: &[&Config], ranks: usize) -> Vec<Rows> {
    super::Sharding::zigzag(documents, ranks).unwrap().owned().to_vec()
}
