//! Linear regression over named features, with the weights in a table.
//!
//! ```text
//! cargo build --example regression
//! shardwell run --servers 2 target/debug/examples/regression
//! ```

use shardwell::{Adagrad, Cluster, Constant, Missing, Options, SparseSettings, hash_id};

const PRICES: [([&str; 2], f32); 4] = [
    (["tea", "small"], 2.0),
    (["tea", "large"], 3.0),
    (["coffee", "small"], 3.5),
    (["coffee", "large"], 4.5),
];

fn main() -> shardwell::Result<()> {
    let address = std::env::var("SHARDWELL_ADDRESS").unwrap_or_else(|_| "127.0.0.1:7470".into());
    let cluster = Cluster::connect(&address, Options::from_env())?;
    let settings = SparseSettings::new(1)
        .with_init(Constant { value: 0.0 })
        .with_optimizer(Adagrad { lr: 1.0, ..Adagrad::default() });
    let weights = cluster.sparse_table("prices", settings)?;

    let ids: Vec<i64> = PRICES.iter().flat_map(|(features, _)| features.map(hash_id)).collect();
    let predict = || -> shardwell::Result<Vec<f32>> {
        let rows = weights.pull(&ids, Missing::Init)?;
        Ok(rows.chunks(2).map(|pair| pair[0] + pair[1]).collect())
    };
    for _ in 0..200 {
        let errors = predict()?.into_iter().zip(PRICES).map(|(guess, (_, price))| guess - price);
        // Each id occurs twice, and the push sums its two gradients.
        weights.push(&ids, &errors.flat_map(|error| [error; 2]).collect::<Vec<_>>())?;
    }
    for (guess, ([drink, size], _)) in predict()?.into_iter().zip(PRICES) {
        println!("{size} {drink}: {guess:.2}");
    }
    cluster.close()
}
