//! Runs one MLP block of a Llama-like bundle, down(silu(gate(x)) * up(x)), and prints each token's output on a line.
//!
//!     mlp BUNDLE model.layers.0.mlp [GPU_INDEX]

mod welter;

use std::process::ExitCode;
use welter::{Array, Bundle, Layout, Queue, Role};

const TOKENS: usize = 3;

fn run(path: &str, block: &str, device: i32) -> welter::Result<()> {
    let queue = Queue::on(device);
    let bundle = Bundle::open(path)?;
    let names = ["gate", "up", "down"].map(|projection| format!("{block}.{projection}_proj.weight"));
    // Gate and up become one matrix, whose product applies the activation too.
    let gate_up = bundle.load(&names[..2], Role::Swiglu, Layout::Palette, &queue)?;
    let down = bundle.load(&names[2..], Role::Linear, Layout::Huffman, &queue)?;

    let to_bf16 = |value: f32| (value.to_bits() >> 16) as u16;
    let input: Vec<_> = (0..TOKENS * gate_up.in_features()).map(|i| to_bf16((i % 17) as f32 / 8.0 - 1.0)).collect();
    let inner = gate_up.multiply(&Array::upload(&input, &queue)?, TOKENS)?;
    let output = down.multiply(&inner, TOKENS)?.download()?;

    for token in output.chunks(output.len() / TOKENS) {
        let values: Vec<_> = token.iter().map(|&bits| f32::from_bits(u32::from(bits) << 16).to_string()).collect();
        println!("{}", values.join(" "));
    }
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let device = arguments.get(2).map_or(Ok(welter::CPU), |index| index.parse());
    let (status, message) = match (arguments.as_slice(), device) {
        ([path, block] | [path, block, _], Ok(device)) => match run(path, block, device) {
            Ok(()) => return ExitCode::SUCCESS,
            Err(error) => (1, format!("mlp: {error}")),
        },
        _ => (2, "usage: mlp BUNDLE BLOCK [GPU_INDEX]".to_owned()),
    };
    eprintln!("{message}");
    ExitCode::from(status)
}
