//! The IAM roles of the control plane, the nodes and the add-ons.

use serde_json::{Value, json};
use windlass_spec::shortened;
use windlass_terraform::{Module, attribute};

use super::schema::ROLE;
use crate::inputs::Inputs;

/// The statement that lets one of AWS's services assume a role.
pub(crate) fn trust(service: &str) -> Value {
    json!({ "Effect": "Allow", "Action": "sts:AssumeRole", "Principal": { "Service": format!("{service}.amazonaws.com") } })
}

/// Adds an IAM role, and returns its name. `trust` is the statement that says who may assume it.
/// `policies` are the names of AWS managed policies, each with its path.
pub(crate) fn role(
    module: &mut Module,
    inputs: &Inputs,
    label: &str,
    trust: Value,
    policies: &[&str],
) -> String {
    let name = shortened(&format!("eks-{label}.{}", inputs.cluster.name), 64);
    let partition = inputs.managed.location.partition().0;
    let body = json!({ "name": name, "assume_role_policy": json!({ "Version": "2012-10-17", "Statement": [trust] }).to_string(), "tags=": inputs.tags(Value::Null) });
    module
        .add(ROLE, label, body, "what these act as")
        .imported_by(&name);
    for policy in policies {
        let arn = format!("arn:{partition}:iam::aws:policy/{policy}");
        let body = json!({ "role": attribute(ROLE, label, "name"), "policy_arn": arn });
        module
            .add(
                "aws_iam_role_policy_attachment",
                &format!("{label}-{policy}"),
                body,
                policy,
            )
            .imported_by(format!("{name}/{arn}"));
    }
    name
}
