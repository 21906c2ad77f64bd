//! The items of `spec.addons`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::addons::AddonItem;
use crate::diagnostic::{Code, Diagnostics};
use crate::fields::parse_duration;
use crate::manifest::Field;
use crate::manifest::readers::parse_url;
use crate::names::check_dns_name;
use crate::network::{Network, PodNetwork};
use crate::platform::Platform;

/// Helm's limit.
const MAX_NAME: usize = 53;

pub(super) fn resolve(
    list: &Field,
    enabled: &BTreeSet<&str>,
    network: &Network,
    cni: &Field,
    found: &mut Diagnostics,
) -> BTreeMap<String, AddonItem> {
    let mut items = BTreeMap::new();
    let mut fields = Vec::new();
    for field in list
        .items()
        .into_iter()
        .filter(|item| !item.get("manifest").is_set())
    {
        let Some(name) = field
            .get("name")
            .required(found)
            .parse_with(found, |name| label(name, MAX_NAME))
        else {
            continue;
        };
        let section = Platform::all_addon_sections()
            .into_iter()
            .find(|section| section.releases.contains(&name.as_str()))
            .map(|section| section.path);
        let brings_chart = ["repository", "content"]
            .iter()
            .any(|key| field.get(key).is_set());
        if let Some(section) = section.filter(|_| !enabled.contains(name.as_str()) && !brings_chart)
        {
            field
                .get("name")
                .invalid(found, format!("{name} is not switched on"))
                .hint(format!("switch it on in spec.{section}"));
        } else if items
            .insert(
                name.clone(),
                item(&field, enabled.contains(name.as_str()), found),
            )
            .is_some()
        {
            field
                .get("name")
                .invalid(found, format!("there is another item named {name}"))
                .hint("join the two");
        }
        fields.push((name, field));
    }
    for (name, field) in &fields {
        for other in field.get("after").items() {
            let text = other.text().unwrap_or_default();
            if !items.contains_key(&text) && !enabled.contains(text.as_str()) {
                other
                    .invalid(found, format!("the cluster has no release {text:?}"))
                    .hint("`windlass get addons` lists them");
            } else if comes_after(&items, &text, name, &mut BTreeSet::new()) {
                other.invalid(
                    found,
                    format!("{name} and {text} would wait for each other"),
                );
            }
        }
    }
    // A network that was refused counts as this one.
    if network.provider == PodNetwork::Cni
        && !found.has_errors()
        && !items.values().any(|item| item.is_pod_network)
    {
        let message = "no node is Ready, and `up` waits, until you install a pod network".into();
        cni.report(found, Code::Risky, message)
            .hint("add it to spec.addons, with podNetwork: true");
    }
    items
}

fn comes_after<'a>(
    items: &'a BTreeMap<String, AddonItem>,
    name: &'a str,
    other: &str,
    seen: &mut BTreeSet<&'a str>,
) -> bool {
    let mut before = items.get(name).into_iter().flat_map(|item| &item.after);
    name == other || (seen.insert(name) && before.any(|next| comes_after(items, next, other, seen)))
}

fn label(name: &str, most: usize) -> Result<String, String> {
    check_dns_name(name, most).map_err(|error| error.to_string())?;
    if name.contains('.') {
        Err("it can't have a dot".into())
    } else {
        Ok(name.to_owned())
    }
}

fn item(field: &Field, is_built_in: bool, found: &mut Diagnostics) -> AddonItem {
    let [content, repository, values, timeout] =
        ["content", "repository", "values", "timeout"].map(|key| field.get(key));
    let (unfit, cause): (&[&str], _) = match (is_built_in, content.is_set()) {
        (true, _) => {
            if repository.is_set() || field.get("chart").is_set() {
                repository.required(found);
                field.get("version").required(found);
            }
            (
                &["content", "namespace", "podNetwork"],
                "a built-in addon can't have this",
            )
        }
        (false, true) => (
            &["repository", "chart", "version", "values", "image"],
            "an item with content can't have this",
        ),
        (false, false) => {
            repository.required(found);
            field.get("version").required(found);
            (
                &["image"],
                "Windlass does not know which value of your chart that is",
            )
        }
    };
    unfit
        .iter()
        .map(|key| field.get(key))
        .filter(Field::is_set)
        .for_each(|other| _ = other.invalid(found, cause).hint("remove it"));
    if values.is_set() && !values.value().is_object() {
        values.invalid(found, "it must be a mapping");
    }
    let seconds = timeout
        .text()
        .and_then(|text| parse_duration(&text))
        .map(|limit| limit.as_secs());
    if seconds.is_some_and(|seconds| !(1..=86_400).contains(&seconds)) {
        timeout.invalid(found, "it must be from 1s to 24h");
    }
    let url =
        |text: &str| parse_url(&text.replacen("oci://", "https://", 1)).map(|_| text.to_owned());
    let word = |text: &str| match text.starts_with(char::is_alphanumeric)
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || ".-_+".contains(c))
    {
        true => Ok(text.to_owned()),
        false => Err("it can have only letters, digits, and inner . - _ or +"),
    };
    if field
        .get("version")
        .text()
        .is_some_and(|text| text.parse::<f64>().is_ok())
    {
        let cause = "YAML reads this as a number, and Helm as a range of versions";
        field
            .get("version")
            .invalid(found, cause)
            .hint("give all three parts");
    }
    AddonItem {
        repository: repository.parse_with(found, url),
        chart: field.get("chart").parse_with(found, word),
        version: field.get("version").parse_with(found, word),
        image: field.get("image").word(),
        namespace: field
            .get("namespace")
            .parse_with(found, |name| label(name, 63)),
        values: values.value().clone(),
        objects: content.parse_with(found, objects).unwrap_or_default(),
        after: field.get("after").texts(),
        is_pod_network: field.get("podNetwork").flag() == Some(true),
        timeout_seconds: seconds.and_then(|seconds| seconds.try_into().ok()),
    }
}

fn objects(text: &str) -> Result<Vec<Value>, String> {
    let documents =
        crate::yaml::documents(text).map_err(|error| format!("it is not YAML: {error}"))?;
    let of_list = |document: Value| {
        document["items"]
            .as_array()
            .cloned()
            .filter(|_| document["kind"] == "List")
            .unwrap_or(vec![document])
    };
    let objects: Vec<Value> = documents.into_iter().flat_map(of_list).collect();
    let is_whole = |object: &Value| {
        [
            &object["apiVersion"],
            &object["kind"],
            &object["metadata"]["name"],
        ]
        .iter()
        .all(|value| value.is_string())
    };
    match objects.iter().position(|object| !is_whole(object)) {
        Some(index) => Err(format!(
            "its object {} lacks apiVersion, kind or metadata.name",
            index + 1
        )),
        None if objects.is_empty() => Err("it holds no object".into()),
        None => Ok(objects),
    }
}
