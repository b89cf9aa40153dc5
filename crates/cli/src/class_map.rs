//! The option `--class-map` of `eval` and `update`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::Args;

#[derive(Args)]
pub struct ClassMapArgs {
    /// Map DATA's class FROM to the model's class TO. May be repeated
    #[arg(long = "class-map", value_name = "FROM=TO", value_parser = parse_pair)]
    pairs: Vec<(String, String)>,
}

impl ClassMapArgs {
    pub fn to_map(&self) -> Result<BTreeMap<String, String>> {
        let mut map = BTreeMap::new();
        for (from, to) in &self.pairs {
            ensure!(
                map.insert(from.clone(), to.clone()).is_none(),
                "--class-map names `{from}` twice"
            );
        }
        Ok(map)
    }
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(from, to)| !from.is_empty() && !to.is_empty());
    pair.map(|(from, to)| (from.into(), to.into())).ok_or("expected two class names, as in 0=cat")
}
