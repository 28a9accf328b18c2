//! Compiles the protocol with protox, so that a build needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files = protox::compile(
        ["settings.proto", "cluster.proto", "job.proto", "graph.proto", "messages.proto"],
        ["proto"],
    )?;
    // In Rust, the versions of a state share the tables that they have in common.
    let messages = files.file.iter_mut().flat_map(|file| &mut file.message_type);
    let state = messages.filter(|message| message.name() == "State");
    let mut fields = state.flat_map(|state| &mut state.field);
    let tables = fields.find(|field| field.name() == "tables").ok_or("State has no tables")?;
    tables.type_name = Some(".SharedTable".into());
    let serde = "#[derive(serde::Serialize, serde::Deserialize)]";
    let mut config = prost_build::Config::new();
    config.extern_path(".SharedTable", "crate::messages::SharedTable");
    config.type_attribute(".settings", serde);
    config.enum_attribute(".settings", r#"#[serde(tag = "kind")]"#);
    config.enum_attribute(".settings", "#[non_exhaustive]");
    config.message_attribute(".settings.SparseSettings", "#[non_exhaustive]");
    config.message_attribute(".settings.SparseSettings", "#[serde(default)]");
    config.field_attribute(".settings.SparseSettings.dtype", r#"#[serde(with = "super::dtype")]"#);
    let if_set = r#"#[serde(skip_serializing_if = "Option::is_none")]"#;
    config.field_attribute(".settings.SparseSettings.init_key", if_set);
    config.field_attribute(".settings.SparseSettings.resident", if_set);
    let of_jobs =
        ["Act", "Decision", "TxnId", "JobSettings", "JobUsage", "Pace", "Rate", "Verdict"];
    for message in ["Schema", "EdgeSet", "EdgeType", "Feature"].into_iter().chain(of_jobs) {
        config.type_attribute(format!(".messages.{message}"), serde);
    }
    // Manifests before format 4 lack the later fields.
    config.message_attribute(".messages.EdgeSet", "#[serde(default)]");
    config.field_attribute(".messages.Feature.edge_type", if_set);
    config.btree_map([".federated"]);
    config.compile_fds(files)?;
    Ok(())
}
