//! Creates, extends and repacks [`SufficientStatistics`].

use flcnn_runtime::SufficientStatistics;

/// Returns the statistics of zero rows around `center`.
pub fn create_empty(center: Vec<f32>, class_count: usize) -> SufficientStatistics {
    SufficientStatistics {
        class_totals: vec![0.0; class_count],
        class_sums: vec![0.0; center.len() * class_count],
        center,
        packed_gram: Default::default(),
    }
}

/// Appends empty classes up to `class_count`.
pub fn extend_classes(statistics: &mut SufficientStatistics, class_count: usize) {
    let SufficientStatistics { class_totals, class_sums, .. } = statistics;
    let zeros = vec![0.0; class_count - class_totals.len()];
    let rows = class_sums.chunks(class_totals.len());
    *class_sums = rows.flat_map(|row| [row, &zeros].concat()).collect();
    class_totals.resize(class_count, 0.0);
}

/// Moves the packed Gram matrix, if there is one, into the upper triangle of a square matrix.
pub fn unpack_gram(statistics: &mut SufficientStatistics) -> Option<Vec<f32>> {
    let packed_gram = std::mem::take(&mut statistics.packed_gram);
    let dimension = statistics.center.len();
    let mut remaining = &packed_gram[..];
    let mut gram = vec![0.0; dimension * dimension];
    for (index, row) in gram.chunks_mut(dimension).enumerate() {
        row[index..].copy_from_slice(remaining.split_off(..dimension - index)?);
    }
    Some(gram)
}

/// Stores the upper triangle of the square matrix `gram`.
pub fn pack_gram(statistics: &mut SufficientStatistics, gram: &[f32]) {
    let dimension = statistics.center.len();
    let mut packed_gram = Vec::with_capacity(dimension * (dimension + 1) / 2);
    gram.chunks(dimension).enumerate().for_each(|(index, row)| packed_gram.extend(&row[index..]));
    statistics.packed_gram = packed_gram.into();
}
