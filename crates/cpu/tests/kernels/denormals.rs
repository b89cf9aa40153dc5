//! Checks that denormals are flushed to zero: x86-64 can be 100 times slower on denormal values.

use flcnn_compute::{Device, Op, Precision, Program, Sample, Shape, Step, Term};
use flcnn_cpu::Cpu;

use crate::print_uncaptured;

#[test]
fn every_thread_flushes_denormal_results_to_zero() {
    if !cfg!(target_arch = "x86_64") {
        return print_uncaptured("skipped: only x86-64 flushes denormals");
    }
    let image_count = 64;
    let shape = Shape::new(32, 32, 16);
    let mut program = Program::new(image_count);
    let [input, output] = [(); 2].map(|()| program.add_host_visible_activation(shape));
    let terms = vec![Term { input: input.into(), weight: 1e-20, dropout: None }];
    program.ops.push(Op::WeightedSum { terms, output: output.into() });
    let mut runner = Cpu::new(Some(4), Precision::F32).unwrap().load(program).unwrap();
    for (value, is_denormal) in [(1e-10, false), (1e-20, true)] {
        runner.write_activations(input, &vec![value; image_count * shape.value_count()]).unwrap();
        runner.run(&vec![Sample::default(); image_count], Step::FIRST).unwrap();
        let products = runner.read_activations(output, image_count).unwrap();
        assert!(products.iter().all(|product| (product.to_bits() == 0) == is_denormal));
    }
}
