//! The GCE mock's service accounts, roles and policies, and what they allow.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::compute::Reply;
use super::{PROJECT, items, permissions, word};

/// The predefined roles that the product grants, as far as the mock has their permissions.
const ROLES: [(&str, &str); 7] = [
    ("roles/storage.objectCreator", "storage.objects.create"),
    (
        "roles/storage.legacyBucketWriter",
        "storage.objects.list storage.objects.create storage.objects.delete",
    ),
    (
        "roles/storage.objectViewer",
        "storage.objects.get storage.objects.list",
    ),
    (
        "roles/storage.objectUser",
        "storage.objects.get storage.objects.list storage.objects.create storage.objects.delete \
         storage.multipartUploads.create storage.multipartUploads.abort",
    ),
    ("roles/storage.legacyBucketReader", "storage.objects.list"),
    (
        "roles/cloudkms.cryptoKeyDecrypter",
        "cloudkms.cryptoKeyVersions.useToDecrypt",
    ),
    ("roles/iam.serviceAccountUser", "iam.serviceAccounts.actAs"),
];

#[derive(Default)]
pub struct Iam {
    /// The service accounts and custom roles, by name.
    pub things: BTreeMap<String, Value>,
    /// The bindings, by resource.
    pub policies: BTreeMap<String, Value>,
}

/// Returns a permission or a predefined role that the request names and Google does not have.
fn unknown_name(body: &Value) -> Option<&str> {
    let known = permissions::known();
    let listed = [
        &body["role"]["includedPermissions"],
        &body["includedPermissions"],
        &body["permissions"],
    ];
    let roles = items(&body.get("policy").unwrap_or(body)["bindings"])
        .map(|binding| word(&binding["role"]));
    let mut names = listed
        .into_iter()
        .flat_map(items)
        .map(word)
        .chain(roles.filter(|role| role.starts_with("roles/")));
    names.find(|name| !known.contains(*name))
}

impl Iam {
    pub(super) fn answer(&mut self, verb: &str, path: &str, mut body: Value) -> Reply {
        let name = path
            .trim_start_matches("v1/")
            .trim_end_matches("/iam")
            .split(':')
            .next()
            .unwrap_or_default()
            .replace("projects/-", &format!("projects/{PROJECT}"));
        let missing = || (404, format!("{name} was not found"));
        if let Some(unknown) = unknown_name(&body) {
            return Err((400, format!("{unknown} is not valid")));
        }
        if verb == "setIamPolicy" {
            let bindings = body.get("policy").unwrap_or(&body)["bindings"].clone();
            self.policies.insert(
                name.clone(),
                items(&bindings)
                    .filter(|binding| binding["members"][0].is_string())
                    .cloned()
                    .collect(),
            );
            self.policies.retain(|_, bindings| bindings[0].is_object());
        }
        match verb {
            "getIamPolicy" | "setIamPolicy" => {
                Ok(json!({ "bindings": self.policies.get(&name), "etag": "AA==", "version": 3 }))
            }
            "testIamPermissions" => Ok(json!({ "permissions": body["permissions"] })),
            "list" => {
                let accounts = self
                    .things
                    .values()
                    .filter(|thing| thing["email"].is_string());
                Ok(json!({ "accounts": accounts.collect::<Vec<_>>() }))
            }
            "create" => {
                let (mut created, id) = match body["accountId"]
                    .as_str()
                    .map(|id| format!("{id}@{PROJECT}.iam.gserviceaccount.com"))
                {
                    Some(email) => (
                        json!({ "email": email, "uniqueId": "1", "projectId": PROJECT, "description": body["serviceAccount"]["description"] }),
                        email,
                    ),
                    None => (body["role"].take(), word(&body["roleId"]).into()),
                };
                created["name"] = json!(format!("{name}/{id}"));
                self.things
                    .insert(word(&created["name"]).into(), created.clone())
                    .map_or(Ok(created), |_| Err((409, format!("{id} already exists"))))
            }
            "get" => self.things.get(&name).cloned().ok_or_else(missing),
            "patch" => self
                .things
                .get_mut(&name)
                .map(|stored| {
                    windlass_addons::merge(stored, body);
                    stored.clone()
                })
                .ok_or_else(missing),
            "delete" => self
                .things
                .remove(&name)
                .map(|_| json!({}))
                .ok_or_else(missing),
            _ => Err((501, format!("the mock has no {verb}"))),
        }
    }

    /// Whether the project's policy, or that of `resource`, gives the permission to the service
    /// account whose email is `account`. `name` is the resource name that conditions test.
    pub(super) fn allows(
        &self,
        account: &str,
        permission: &str,
        resource: &str,
        name: &str,
    ) -> bool {
        let has = |role: &Value| match ROLES.iter().find(|(known, _)| role == known) {
            Some((_, all)) => all.split(' ').any(|granted| granted == permission),
            None => self.things.get(word(role)).is_some_and(|custom_role| {
                items(&custom_role["includedPermissions"]).any(|granted| granted == permission)
            }),
        };
        let holds = |condition: &Value| {
            condition.is_null()
                || word(&condition["expression"])
                    .split('"')
                    .skip(1)
                    .step_by(2)
                    .any(|start| name.starts_with(start))
        };
        let project = format!("projects/{PROJECT}");
        let mut bindings = [&project, resource]
            .into_iter()
            .filter_map(|scope| self.policies.get(scope))
            .flat_map(items);
        bindings.any(|binding| {
            has(&binding["role"])
                && holds(&binding["condition"])
                && items(&binding["members"])
                    .any(|member| *member == format!("serviceAccount:{account}"))
        })
    }
}
