//! Derives the edges of a CUDA graph from the memory that its tasks access.

use flcnn_compute::ArenaLayout;

use super::{BufferId, Task};

/// Returns, for each task, the indices of the earlier tasks with which it has a read-write or
/// write-write conflict. Dependencies that follow transitively from others are omitted.
pub fn compute_dependencies(tasks: &[Task], layout: &ArenaLayout) -> Vec<Vec<usize>> {
    let overlap = |&BufferId(a): &BufferId, &BufferId(b): &BufferId| {
        let (a, b) = (&layout.ranges[a], &layout.ranges[b]);
        a.start < b.end && b.start < a.end
    };
    let conflicts = |writer: &Task, other: &Task| {
        writer.writes.iter().any(|a| other.accesses.iter().any(|b| overlap(a, b)))
    };
    let mut dependencies = Vec::<Vec<usize>>::new();
    for (index, task) in tasks.iter().enumerate() {
        let mut direct = Vec::new();
        let mut is_ancestor = vec![false; index];
        for (earlier_index, earlier) in tasks[..index].iter().enumerate().rev() {
            if !is_ancestor[earlier_index] && (conflicts(task, earlier) || conflicts(earlier, task))
            {
                direct.push(earlier_index);
                is_ancestor[earlier_index] = true;
            }
            if is_ancestor[earlier_index] {
                dependencies[earlier_index].iter().for_each(|&parent| is_ancestor[parent] = true);
            }
        }
        dependencies.push(direct);
    }
    dependencies
}
