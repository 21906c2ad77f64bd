//! The JSON Schema of a document, for editors and other tools.

use serde_json::{Map, Value, json};

use super::reference::meaning;
use super::{Class, Entry, Type, document};
use crate::kind::{API_VERSIONS, Kind};

/// Returns the schema. Each field states in `x-windlass-class` whether it is honoured (it takes
/// effect), obsolete or unsupported. A field that is always an error accepts only null.
pub fn schema() -> Value {
    let definition = |kind: Kind| {
        let mut schema = entry_schema(document(kind), "honoured");
        schema["type"] = json!("object");
        schema["required"] = json!(["apiVersion", "kind"]);
        schema["properties"]["apiVersion"]["enum"] = json!(API_VERSIONS);
        (kind.to_string(), schema)
    };
    let choice = |kind: Kind| json!({ "if": { "properties": { "kind": { "const": kind } } }, "then": { "$ref": format!("#/definitions/{kind}") } });
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A document of a Windlass manifest",
        "type": "object",
        "required": ["kind"],
        "properties": { "kind": { "enum": Kind::ALL } },
        "allOf": Kind::ALL.map(choice),
        "definitions": Kind::ALL.map(definition).into_iter().collect::<Map<_, _>>(),
    })
}

/// Returns the schema of one field. `inherited` is its parent's `x-windlass-class`, which the field
/// keeps unless it is obsolete or unsupported itself.
fn entry_schema(entry: &Entry, inherited: &str) -> Value {
    let (class, description, is_refused) = match entry.class {
        Class::Obsolete(obsolete) => (
            "obsolete",
            Some(format!("Obsolete: {}; {}", obsolete.why, obsolete.instead)),
            obsolete.harmless.is_none(),
        ),
        Class::Unsupported { .. } => ("unsupported", Some("Not supported".into()), true),
        _ => (inherited, meaning(entry), false),
    };
    let mut schema = type_schema(entry.kind);
    if matches!(entry.kind, Type::Section | Type::Sections) {
        let section = if entry.kind == Type::Section {
            &mut schema
        } else {
            &mut schema["items"]
        };
        let fields = entry
            .fields
            .iter()
            .map(|field| (field.name.to_owned(), entry_schema(field, class)));
        section["properties"] = Value::Object(fields.collect());
        section["additionalProperties"] = json!(false);
    }
    schema["x-windlass-class"] = json!(class);
    if !entry.platforms.is_empty() {
        schema["x-windlass-cloud"] = json!(entry.platforms_in_words());
    }
    if let Some(description) = description {
        schema["description"] = json!(description);
    }
    if is_refused {
        schema["enum"] = json!([null]);
    }
    schema
}

fn type_schema(kind: Type) -> Value {
    let text = json!({ "type": ["string", "number", "boolean", "null"] });
    let mut schema = match kind {
        Type::Text => text,
        Type::Boolean => {
            json!({ "type": ["boolean", "string", "null"], "pattern": "^(true|false|yes|no|on|off)$" })
        }
        Type::Count => json!({ "type": ["integer", "null"], "minimum": 0 }),
        Type::Integer => json!({ "type": ["integer", "null"] }),
        Type::Number | Type::Amount => json!({ "type": ["number", "string", "null"] }),
        Type::Duration => {
            json!({ "type": ["string", "null"], "pattern": "^(0|([0-9.]+(ns|us|µs|ms|s|m|h))+)$" })
        }
        Type::Texts | Type::Sections => {
            json!({ "type": ["array", "null"], "items": kind.item().map(type_schema) })
        }
        Type::Arguments => {
            json!({ "type": ["object", "null"], "additionalProperties": { "anyOf": [text, type_schema(Type::Texts)] } })
        }
        Type::Map | Type::Gates | Type::Lists => {
            json!({ "type": ["object", "null"], "additionalProperties": kind.entry().map(type_schema) })
        }
        Type::Section => json!({ "type": ["object", "null"] }),
        Type::Anything => json!({}),
    };
    schema["x-windlass-type"] = json!(kind.name());
    schema
}
