//! Rendering a set of template files into one stream of YAML documents.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use windlass_spec::catalog::Channel;
use windlass_spec::yaml;

use crate::interpreter::{self, Library};
use crate::limits::WorkLimit;
use crate::parser::{self, Parsed};
use crate::syntax::Template;
use crate::value::Value;
use crate::{File, Values, functions};

const SEPARATOR: &str = "---\n";

#[derive(Debug, Clone)]
pub struct Options {
    /// Whether a key that the values lack is an error, rather than `<no value>`.
    pub fail_on_missing: bool,
    /// Whether to reformat each document, with sorted keys and no comments.
    pub format_yaml: bool,
    /// The channel, whose recommended versions and images the `ChannelRecommended...` functions
    /// give.
    pub channel: Channel,
    /// The variables that `env` and `expandenv` read.
    pub environment: BTreeMap<String, String>,
    /// The time that `now` gives, in the zone that `date` uses.
    pub now: jiff::Zoned,
}

/// Renders all `templates`, and joins their documents with `---`. `snippets` are the files that the
/// templates can include.
pub fn render(
    templates: &[File],
    snippets: &[File],
    values: &Values,
    options: Options,
) -> Result<String> {
    let snippets = snippets
        .iter()
        .map(parser::parse)
        .collect::<Result<Vec<_>>>()
        .context("can't read a snippet")?;
    // As in kOps, what one template changes with `set` or `merge` is seen by the next.
    let values = Value::from_json(&values.root);
    let work_limit = WorkLimit::default();
    let mut documents = Vec::new();
    for file in templates {
        let name = &file.0;
        let rendered = parser::parse(file)
            .and_then(|main| {
                interpreter::execute(
                    &main.template,
                    &library(&main, &snippets),
                    &values,
                    &options,
                    &work_limit,
                )
            })
            .with_context(|| format!("can't render {name}"))?;
        if options.format_yaml {
            documents
                .extend(reformat(&rendered).with_context(|| format!("{name} does not give YAML"))?);
        } else if !rendered.is_empty() {
            documents.push(rendered);
        }
    }
    // Without a final newline, the last line of a document would run into the separator.
    for document in documents
        .iter_mut()
        .rev()
        .skip(1)
        .filter(|document| !document.ends_with('\n'))
    {
        document.push('\n');
    }
    Ok(documents.join(SEPARATOR))
}

/// Collects the templates that can be called. A snippet's name is its file's name without the
/// directory. Of two templates with one name, the later one wins.
fn library<'a>(main: &'a Parsed<'a>, snippets: &'a [Parsed<'a>]) -> Library<'a> {
    let mut library = Library::new();
    let mut add = |name: &'a str, template: &'a Template<'a>| {
        if !template.is_blank() || !library.contains_key(name) {
            library.insert(name, template);
        }
    };
    main.definitions
        .iter()
        .for_each(|(name, template)| add(name, template));
    for snippet in snippets {
        let path = &snippet.template.file.0;
        add(
            Path::new(path)
                .file_name()
                .and_then(|name| name.to_str())
                .unwrap_or(path),
            &snippet.template,
        );
        snippet
            .definitions
            .iter()
            .for_each(|(name, template)| add(name, template));
    }
    library
}

fn reformat(text: &str) -> Result<Vec<String>> {
    let mut documents = yaml::go::documents(text)?;
    documents.retain(|document| document.as_object().is_none_or(|fields| !fields.is_empty()));
    documents
        .iter()
        .map(|document| functions::to_yaml(&Value::from_json(document)))
        .collect()
}
