//! TLS, credentials, secrets and the least privileges.

use mongodb::bson::doc;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use crate::support::{Load, Mongod, Process, Rabbit, Scene, assert_mentions, free_port};

const PASSWORD: &str = "hunter2";

/// Writes `NAME-ca.pem`, and `NAME.pem` with a certificate for localhost and its key.
pub fn certify(scene: &Scene, name: &str) -> [String; 2] {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(["localhost".into()])
        .unwrap()
        .signed_by(&key, &authority)
        .unwrap();
    [
        scene.file(&format!("{name}-ca.pem"), authority.pem()),
        scene.file(&format!("{name}.pem"), leaf.pem() + &key.serialize_pem()),
    ]
}

#[tokio::test]
async fn mutual_tls_works_and_a_wrong_ca_host_name_or_client_is_refused() {
    let files = Scene::new().await;
    let ([ca, identity], [other_ca, other_identity]) =
        (certify(&files, "ours"), certify(&files, "other"));
    let tls_port = free_port();
    let rabbit = Rabbit::started(&[
        &format!("listeners.ssl.1 = 127.0.0.1:{tls_port}"),
        &format!("ssl_options.cacertfile = {ca}"),
        &format!("ssl_options.certfile = {identity}"),
        &format!("ssl_options.keyfile = {identity}"),
        "ssl_options.verify = verify_peer",
        "ssl_options.fail_if_no_peer_cert = true",
    ])
    .await;
    let mongod = Mongod::standalone(&[
        "--tlsMode",
        "allowTLS",
        "--tlsCAFile",
        &ca,
        "--tlsCertificateKeyFile",
        &identity,
    ])
    .await;

    let scene = async |host: &str, ca: &str, identity: &str| {
        let options = format!("tls=true&tlsCAFile={ca}&tlsCertificateKeyFile={identity}");
        (Scene::on(Some(rabbit.url()), Some(mongod.url())).await)
            .with("amqp.url", &format!("amqps://{host}:{tls_port}"))
            .with("amqp.ca_file", ca)
            .with("amqp.cert_file", identity)
            .with("amqp.key_file", identity)
            .with(
                "mongo.url",
                &format!("mongodb://{host}:{}/?{options}", mongod.port),
            )
    };
    let good = scene("localhost", &ca, &identity).await;
    let worker = good.worker().await;
    Load::of(&good, 500).await.verify(&good, worker).await;

    for (host, ca, identity, mention) in [
        ("localhost", &other_ca, &identity, "UnknownIssuer"),
        ("127.0.0.1", &ca, &identity, "not valid for name"),
        ("localhost", &ca, &other_identity, ""),
    ] {
        let bad = scene(host, ca, identity).await;
        let (rabbit, mongo) = tokio::join!(bad.run(&["status"]), bad.run(&["show", "a"]));
        assert_mentions(&rabbit.exits(1).stderr, &["cannot reach RabbitMQ", mention]);
        assert_mentions(&mongo.exits(1).stderr, &["MongoDB", mention]);
    }
}

/// Servers that ask for a login, and a user on each with only what docs/deploy.md lists.
pub async fn guarded_scene() -> (Scene, Mongod, Rabbit) {
    let (mongod, rabbit) = (
        Mongod::standalone(&["--auth"]).await,
        Rabbit::started(&[]).await,
    );
    mongod
        .admin(doc! {"createUser": "root", "pwd": "root", "roles": ["root"]})
        .await;
    let root_url = mongod.url().replace("//", "//root:root@");
    let mut scene = Scene::on(Some(rabbit.url()), Some(root_url)).await;
    let name = scene.name.clone();

    let privilege = |collection| {
        doc! {
            "resource": {"db": &name, "collection": collection},
            "actions": ["find", "insert", "update", "listIndexes", "createIndex"],
        }
    };
    let role = doc! {"createRole": "merge", "privileges": [privilege("companies"), privilege("locks")], "roles": []};
    scene.database.run_command(role).await.unwrap();
    scene
        .database
        .run_command(doc! {"createUser": "worker", "pwd": PASSWORD, "roles": ["merge"]})
        .await
        .unwrap();
    let queues = format!(r"^{name}(\.dead)?$");
    let with_lock = format!(r"^{name}(\.dead|\.lock)?$");
    rabbit.control(&["add_user", "worker", PASSWORD]).await;
    rabbit
        .control(&[
            "set_permissions",
            "worker",
            &with_lock,
            r"^amq\.default$",
            &queues,
        ])
        .await;

    for (server, url) in [
        (
            "amqp",
            format!("amqp://worker:{PASSWORD}@127.0.0.1:{}\n", rabbit.port),
        ),
        (
            "mongo",
            format!(
                "mongodb://worker:{PASSWORD}@127.0.0.1:{}/{name}\n",
                mongod.port
            ),
        ),
    ] {
        scene.set(&format!("{server}.url"), "");
        scene.set(&format!("{server}.url_file"), &scene.file(server, url));
    }
    (scene, mongod, rabbit)
}

#[tokio::test]
async fn the_least_privileges_suffice_their_loss_is_held_and_no_secret_is_logged() {
    let (scene, _mongod, _rabbit) = guarded_scene().await;
    let traced = || {
        let mut command = scene.command(&["run"]);
        command.env("RUST_LOG", "trace,lapin=trace,mongodb=trace");
        Process::spawn(command)
    };
    let worker = traced().ready().await;
    scene.publish([json!("bad")]).await;
    worker.acks(1).await;
    assert_eq!(scene.rejects().await.len(), 1);
    scene.run(&["status"]).await.exits(0);

    let roles = |role| {
        scene
            .database
            .run_command(doc! {"updateUser": "worker", "roles": [role]})
    };
    roles("read").await.unwrap();
    worker.turns_unready("not authorized").await;
    let load = Load::of(&scene, 50).await;
    worker.reaches("retries_total", 2).await;
    assert_eq!(worker.acked().await, 1);
    roles("merge").await.unwrap();
    worker.recovers().await;
    let mut seen = worker.log() + &worker.get("/metrics").await.1;
    load.verify(&scene, worker).await;

    for server in ["amqp", "mongo"] {
        let url = std::fs::read_to_string(scene.dir.path().join(server)).unwrap();
        scene.file(server, url.replace(PASSWORD, "hunter2-wrong"));
        let refused = traced().output().await.exits(1).stderr;
        assert_mentions(&refused, &["refused", &format!("{server}.url")]);
        seen += &refused;
        scene.file(server, url);
    }
    let as_bytes = format!("{:?}", PASSWORD.as_bytes());
    assert!(
        !seen.contains(PASSWORD) && !seen.contains(as_bytes.trim_matches(['[', ']'])),
        "{seen}"
    );
}
