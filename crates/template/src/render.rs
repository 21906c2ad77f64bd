//! Rendering.

use std::cell::{Cell, RefCell};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use gtmpl_ng::helm_functions::HELM_FUNCTIONS;
use gtmpl_ng::{ExecError, Func, FuncError, Template, Value};

use windlass_spec::catalog::Channel;
use windlass_spec::{Architecture, KubernetesVersion};

use crate::{File, Values};

const SEPARATOR: &str = "---\n";
const MAX_INCLUDES: usize = 50;

#[derive(Debug, Clone)]
pub struct Options {
    /// A key that the values lack is an error, rather than `<no value>`.
    pub fail_on_missing: bool,
    /// Write each document anew, with sorted keys and no comments.
    pub format_yaml: bool,
    pub channel: Channel,
}

thread_local! {
    /// For `include`, which the library calls as a plain function.
    static SNIPPETS: RefCell<Vec<File>> = const { RefCell::new(Vec::new()) };
    static CHANNEL: RefCell<Channel> = RefCell::default();
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// The documents of all `templates`.
pub fn render(templates: &[File], snippets: &[File], values: &Values, options: Options) -> Result<String> {
    let base_name = |path: &str| Path::new(path).file_name().unwrap_or_default().to_string_lossy().into_owned();
    CHANNEL.set(options.channel);
    SNIPPETS.set(snippets.iter().map(|(path, text)| (base_name(path), text.clone())).collect());
    let mut documents = Vec::new();
    for (name, text) in templates {
        let rendered = run(name, text, convert(&values.0, options.fail_on_missing))
            .with_context(|| format!("can't render {name}"))?;
        if options.format_yaml {
            documents.extend(reformat(&rendered).with_context(|| format!("{name} does not give YAML"))?);
        } else if !rendered.is_empty() {
            documents.push(rendered);
        }
    }
    // Else the last line of one would run into the separator.
    for document in documents.iter_mut().rev().skip(1).filter(|document| !document.ends_with('\n')) {
        document.push('\n');
    }
    Ok(documents.join(SEPARATOR))
}

fn reformat(text: &str) -> Result<Vec<String>> {
    let sorted = |mut document: serde_json::Value| {
        document.sort_all_objects();
        Ok(windlass_spec::yaml::to_string(&document)?)
    };
    windlass_spec::yaml::documents(text)?.into_iter().map(sorted).collect()
}

fn run(name: &str, text: &str, context: Value) -> Result<String> {
    let own: [(&str, Func); 7] = [
        ("index", index),
        ("include", include),
        ("indent", |arguments| indent(arguments, false)),
        ("nindent", |arguments| indent(arguments, true)),
        ("ChannelRecommendedKopsKubernetesVersion", |_| {
            recommend(|channel| channel.default_version().map(String::from))
        }),
        ("ChannelRecommendedKubernetesUpgradeVersion", recommended_upgrade),
        ("ChannelRecommendedImage", recommended_image),
    ];
    let mut template = Template::with_name(name);
    template.add_funcs(HELM_FUNCTIONS);
    template.add_funcs(&sprig::FUNCTIONS);
    template.add_funcs(&own);
    for (name, text) in SNIPPETS.with_borrow(Vec::clone) {
        template.add_template(&name, text).with_context(|| format!("can't read the snippet {name}"))?;
    }
    template.parse(text)?;
    template.render(&gtmpl_ng::Context::from(context)).map_err(explain)
}

/// The library's message for a missing key prints all the values, which may hold secrets.
fn explain(error: ExecError) -> anyhow::Error {
    let text = error.to_string();
    match text.split_once("no field ").and_then(|(place, rest)| Some((place, rest.split('`').nth(1)?))) {
        Some((place, key)) => {
            anyhow!("{place} the values have no key {key}\nhint: set it, or add --fail-on-missing=false")
        }
        None => anyhow!(text),
    }
}

/// The library takes a missing field of an `Object` as an error, and one of a `Map` as no value.
fn convert(value: &serde_json::Value, is_strict: bool) -> Value {
    use serde_json::Value as Json;
    match value {
        Json::Null => Value::Nil,
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number.as_i64().map_or_else(|| number.as_f64().unwrap_or_default().into(), Value::from),
        Json::String(text) => text.clone().into(),
        Json::Array(items) => Value::Array(items.iter().map(|item| convert(item, is_strict)).collect()),
        Json::Object(entries) => {
            let entries = entries.iter().map(|(key, value)| (key.clone(), convert(value, is_strict))).collect();
            if is_strict { Value::Object(entries) } else { Value::Map(entries) }
        }
    }
}

/// In Go, `index` is the way to ask for a key that may be missing.
fn index(arguments: &[Value]) -> Result<Value, FuncError> {
    let (first, keys) = arguments.split_first().ok_or(FuncError::AtLeastXArgs("index".into(), 1))?;
    keys.iter().try_fold(first.clone(), |collection, key| {
        let collection = if let Value::Object(entries) = collection { Value::Map(entries) } else { collection };
        gtmpl_ng::funcs::index(&[collection, key.clone()])
    })
}

fn include(arguments: &[Value]) -> Result<Value, FuncError> {
    let [Value::String(name), context] = arguments else { return Err(FuncError::ExactlyXArgs("include".into(), 2)) };
    let snippet = SNIPPETS.with_borrow(|snippets| snippets.iter().rev().find(|(other, _)| other == name).cloned());
    let (_, text) = snippet
        .ok_or_else(|| FuncError::Generic(format!("there is no snippet {name:?}; --snippets names their folder")))?;
    if DEPTH.get() >= MAX_INCLUDES {
        return Err(FuncError::Generic(format!("{name} includes itself")));
    }
    DEPTH.set(DEPTH.get() + 1);
    let rendered = run(&format!("snippet {name}"), &text, context.clone());
    DEPTH.set(DEPTH.get() - 1);
    rendered.map(Value::from).map_err(|error| FuncError::Generic(format!("{error:#}")))
}

/// kOps' own `indent` leaves the first line alone. `nindent` starts a new line, and indents them all.
fn indent(arguments: &[Value], on_new_line: bool) -> Result<Value, FuncError> {
    let [Value::Number(width), Value::String(text)] = arguments else {
        return Err(FuncError::Generic("indent takes a number and text".into()));
    };
    let pad = " ".repeat(width.as_u64().unwrap_or(0).min(1000) as usize);
    let lines = on_new_line.then_some("").into_iter().chain(text.split('\n')).enumerate();
    let lines =
        lines.map(
            |(index, line)| {
                if index == 0 || (line.is_empty() && !on_new_line) { line.into() } else { format!("{pad}{line}") }
            },
        );
    Ok(lines.collect::<Vec<_>>().join("\n").into())
}

fn recommend(ask: impl FnOnce(&Channel) -> Option<String>) -> Result<Value, FuncError> {
    let missing = || FuncError::Generic("the channel recommends none; give it as a value, or use --channel".into());
    CHANNEL.with_borrow(ask).map(Value::from).ok_or_else(missing)
}

/// The recommended patch of a version's minor, unless that is older.
fn recommended_upgrade(arguments: &[Value]) -> Result<Value, FuncError> {
    let [version] = arguments else {
        return Err(FuncError::ExactlyXArgs("ChannelRecommendedKubernetesUpgradeVersion".into(), 1));
    };
    let version: KubernetesVersion = parsed(version)?;
    recommend(|channel| Some(channel.patch(version.minor())?.max(version).into()))
}

fn recommended_image(arguments: &[Value]) -> Result<Value, FuncError> {
    let [cloud, version, architecture] = arguments else {
        return Err(FuncError::ExactlyXArgs("ChannelRecommendedImage".into(), 3));
    };
    let (version, is_arm) = (parsed(version)?, architecture.to_string() == "arm64");
    let architecture = if is_arm { Architecture::Arm64 } else { Architecture::Amd64 };
    recommend(|channel| channel.image(&cloud.to_string(), &version, architecture).map(String::from))
}

fn parsed(version: &Value) -> Result<KubernetesVersion, FuncError> {
    version.to_string().parse().map_err(|error| FuncError::Generic(format!("{error}")))
}

/// Those of sprig's functions that manifests use, and that the library lacks or gives in no fixed order.
mod sprig {
    use super::{Func, FuncError, HELM_FUNCTIONS, Value};

    pub const FUNCTIONS: [(&str, Func); 6] = [
        ("join", join),
        ("splitList", split_list),
        ("sortAlpha", sort_alpha),
        ("toJson", |arguments| Ok(sorted(arguments)?.to_string().into())),
        ("toPrettyJson", |arguments| Ok(format!("{:#}", sorted(arguments)?).into())),
        ("toYaml", |arguments| {
            Ok(windlass_spec::yaml::to_string(&sorted(arguments)?).map_err(failure)?.trim_end().into())
        }),
    ];

    fn failure(cause: impl ToString) -> FuncError {
        FuncError::Generic(cause.to_string())
    }

    fn sorted(arguments: &[Value]) -> Result<serde_json::Value, FuncError> {
        let (_, to_json) =
            HELM_FUNCTIONS.iter().find(|(name, _)| *name == "toJson").ok_or_else(|| failure("there is no toJson"))?;
        let mut value: serde_json::Value = serde_json::from_str(&to_json(arguments)?.to_string()).map_err(failure)?;
        value.sort_all_objects();
        Ok(value)
    }

    fn texts(value: &Value) -> Vec<String> {
        if let Value::Array(items) = value {
            items.iter().map(Value::to_string).collect()
        } else {
            vec![value.to_string()]
        }
    }

    fn join(arguments: &[Value]) -> Result<Value, FuncError> {
        let [separator, list] = arguments else { return Err(FuncError::ExactlyXArgs("join".into(), 2)) };
        Ok(texts(list).join(&separator.to_string()).into())
    }

    fn split_list(arguments: &[Value]) -> Result<Value, FuncError> {
        let [separator, text] = arguments else { return Err(FuncError::ExactlyXArgs("splitList".into(), 2)) };
        Ok(Value::Array(text.to_string().split(&separator.to_string()).map(Value::from).collect()))
    }

    fn sort_alpha(arguments: &[Value]) -> Result<Value, FuncError> {
        let [list] = arguments else { return Err(FuncError::ExactlyXArgs("sortAlpha".into(), 1)) };
        let mut texts = texts(list);
        texts.sort();
        Ok(Value::Array(texts.into_iter().map(Value::from).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(text: &str, fail_on_missing: bool) -> Result<String, String> {
        let file = |name: &str, text: &str| (name.to_owned(), text.to_owned());
        let values =
            Values::from_files(&[file("values", "{zones: [b, a], size: {min: 1, max: 3}, token: SECRET}")]).unwrap();
        let snippets =
            [file("parts/size.yaml", "min: {{ .min }}\nmax: {{ .max }}"), file("loop", "{{ include \"loop\" . }}")];
        let options = Options { fail_on_missing, format_yaml: false, channel: Channel::built_in(&Default::default()) };
        render(&[file("main", text)], &snippets, &values, options).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn templates_render_as_in_kops() {
        let cases = [
            (r#"{{ dict "d" 4 "b" 2 "a" 1 "c" 3 | toYaml }}"#, "a: 1\nb: 2\nc: 3\nd: 4"),
            (r#"{{ dict "d" 4 "b" 2 "a" 1 "c" 3 | toJson }}"#, r#"{"a":1,"b":2,"c":3,"d":4}"#),
            (r#"{{ range $k, $v := dict "d" 4 "b" 2 "a" 1 "c" 3 "e" 5 }}{{ $k }}{{ end }}"#, "abcde"),
            (r#"{{ .zones | sortAlpha | join "," }}"#, "a,b"),
            ("{{ range $key, $value := .size }}{{ $key }}={{ $value }} {{ end }}", "max=3 min=1 "),
            (r#"  {{ include "size.yaml" .size | indent 2 }}"#, "  min: 1\n  max: 3"),
            (r#"a:{{ "b\nc" | nindent 1 }}"#, "a:\n b\n c"),
            (
                r#"{{ hasKey .size "min" }} {{ index . "other" | default 7 }} {{ .size | toJson }}"#,
                r#"true 7 {"max":3,"min":1}"#,
            ),
        ];
        for (text, expected) in cases {
            assert_eq!(rendered(text, true).as_deref(), Ok(expected));
        }
        assert_eq!(rendered("{{ .other }}", false).as_deref(), Ok("<no value>"));
    }

    #[test]
    fn faults_are_named_without_the_values() {
        for (text, message) in
            [("\n{{ .other }}", "no key other"), ("{{ if }}", "main"), (r#"{{ include "loop" . }}"#, "includes itself")]
        {
            let error = rendered(text, true).unwrap_err();
            assert!(error.contains(message) && !error.contains("SECRET"), "{error}");
        }
    }
}
