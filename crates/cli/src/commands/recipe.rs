//! `flcnn recipe`: lists or prints the built-in recipes.

use anyhow::Result;
use clap::Args;
use flcnn::Recipe;
use flcnn::recipe::BUILT_IN;
use serde_json::json;

use crate::output::{print_json, print_line, print_table};

#[derive(Args)]
pub struct RecipeCommand {
    /// The recipe to print
    name: Option<String>,
}

impl RecipeCommand {
    pub fn run(self, json: bool) -> Result<()> {
        let Some(name) = self.name else { return list_recipes(json) };
        let text = Recipe::get_built_in_text(&name)?;
        if json {
            return Ok(print_json(&Recipe::parse(&name, text)?)?);
        }
        Ok(text.trim_end().lines().try_for_each(print_line)?)
    }
}

fn list_recipes(json: bool) -> Result<()> {
    let recipes = BUILT_IN.iter().map(|(name, text)| Recipe::parse(name, text));
    let recipes = recipes.collect::<Result<Vec<_>, _>>()?.into_iter();
    if json {
        let entries =
            recipes.map(|recipe| json!({ "name": recipe.name, "description": recipe.description }));
        return Ok(print_json(&json!({ "recipes": Vec::from_iter(entries) }))?);
    }
    let rows = Vec::from_iter(recipes.map(|recipe| vec![recipe.name, recipe.description]));
    Ok(print_table(&rows, 2)?)
}
